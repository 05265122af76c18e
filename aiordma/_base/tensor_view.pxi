# Part of raw.pyx: checking a torch tensor. A list of a thousand comes through here in one call, and
# each question to torch costs 50 to 100 ns, so none is asked that another has answered.

ctypedef int (*Describe)(void *tensor, Layout *layout) noexcept

cdef struct Exchange:  # the table of C functions that DLPack lets an array's class offer
    uint32_t major
    uint32_t minor
    void *others[4]
    Describe describe

cdef Describe _describe = NULL
cdef object _Parameter = None, _from_dlpack = None


cdef int _look_at_torch() except -1:
    global _describe, _Parameter, _from_dlpack
    cdef Exchange *exchange
    torch = _modules["torch"]
    table = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)  # older versions have none
    if PyCapsule_IsValid(table, "dlpack_exchange_api"):
        exchange = <Exchange *>PyCapsule_GetPointer(table, "dlpack_exchange_api")
        _describe = exchange.describe if exchange.major == 1 else NULL
    _from_dlpack = torch._C._from_dlpack  # what `torch.from_dlpack` does with a capsule
    _Parameter = torch.nn.Parameter
    return 0


cdef Py_ssize_t _plain_size(tensor, Layout *layout) noexcept:
    """The size of an ordinary contiguous tensor, from one call in place of six. 0 for any other."""
    cdef Py_ssize_t count = 1, bits
    cdef int axis
    if _describe == NULL or not (type(tensor) is _Tensor or type(tensor) is _Parameter):
        return 0
    if _describe(<void *>tensor, layout):  # as for a sparse, nested or quantized one
        PyErr_Clear()
        return 0
    bits = layout.bits * <Py_ssize_t>layout.lanes
    if bits % 8 or layout.type_code == _TYPE_COMPLEX:
        return 0
    if layout.device_type != _DEVICE_CPU and layout.device_type != _DEVICE_CUDA:
        return 0
    for axis in reversed(range(layout.ndim)):
        if layout.strides != NULL and layout.shape[axis] != 1 and layout.strides[axis] != count:
            return 0
        if multiply_overflows(count, layout.shape[axis], &count):
            return 0
    return 0 if multiply_overflows(count, bits // 8, &count) else count


def plain_range(thing):
    """The address and size of an ordinary contiguous tensor on the host. None for anything else.

    It does not check that the memory is there, so the range must be found in memory that is.
    """
    cdef Layout layout
    if not is_tensor(thing):
        return None
    if _Parameter is None:
        _look_at_torch()
    cdef Py_ssize_t nbytes = _plain_size(thing, &layout)
    if not nbytes or layout.device_type != _DEVICE_CPU or thing.is_neg():
        return None
    return <uintptr_t>(layout.data + layout.offset), nbytes


def tensor_view(tensor, bint write, is_on_gpu):
    """The tensor's bytes, or their anchor if they are on a GPU.

    Returns None if its memory is there, but is not simply its values in order. If it has no memory
    to use, the error is torch's or says nothing, and finding the cause is left to the caller.
    """
    cdef Layout layout
    cdef uintptr_t address
    cdef bint on_host, in_order = True
    if _Parameter is None:
        _look_at_torch()
    cdef Py_ssize_t nbytes = _plain_size(tensor, &layout), reach = nbytes
    if nbytes:
        address, on_host = layout.data + layout.offset, layout.device_type == _DEVICE_CPU
        storage = tensor.untyped_storage()
    else:
        on_host = tensor.is_cpu
        # The other unusual layouts have no storage.
        if not (on_host or tensor.is_cuda) or tensor.is_quantized or tensor.is_nested:
            raise RuntimeError
        in_order, nbytes = tensor.is_contiguous(), tensor.nbytes
        if not nbytes:
            return empty_view()
        storage = tensor.untyped_storage()
        if type(tensor) is not _Tensor and hasattr(tensor, "fake_mode"):
            raise RuntimeError  # before torch warns about asking for its address
        address, reach = tensor.data_ptr(), nbytes if in_order else _reach(tensor)
        in_order = in_order and not tensor.is_conj()
    anchor = anchor_storage(storage, address, reach, write, on_host)
    if not in_order or tensor.is_neg():
        return None
    return anchor if not on_host or is_on_gpu(tensor) else view_of(address, nbytes, anchor)


cdef Py_ssize_t _reach(tensor) except -1:
    """Bytes from its first element to the end of its last. torch has no negative strides."""
    last = 0
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        last += (size - 1) * stride
    return (last + 1) * tensor.itemsize


cpdef Anchor anchor_storage(
    storage, uintptr_t address, Py_ssize_t nbytes, bint write, bint on_host
):
    """Raises unless that range lies in the torch storage, and can be read, or written."""
    cdef Anchor anchor = Anchor.__new__(Anchor)
    cdef Extent used = Extent(address, address + nbytes)
    anchor.rest_on_storage(storage, used, on_host)
    anchor.probe(used, write)
    return anchor


def tensor_over(tuple shape not None, tuple dtype not None, Memory memory not None, size_t offset):
    """A tensor that keeps `memory` alive, and must fit in it. `dtype` is DLPack's code and bits."""
    cdef Layout layout = Layout(
        memory._address + offset, _DEVICE_CPU, 0, 0, dtype[0], dtype[1], 1, NULL, NULL, 0
    )
    if _Parameter is None:
        _look_at_torch()
    if type(memory) is Received:  # so that passing the tensor on costs no system call
        _remember(memory, layout.data, memory._nbytes - offset)
    return _from_dlpack(_capsule_of(layout, shape, memory))
