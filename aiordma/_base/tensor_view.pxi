# Part of raw.pyx: checking a torch tensor. A list of a thousand comes through here in one call, and
# each question to torch costs 50 to 100 ns, so none is asked that another has answered.

cdef set _real_dtypes = set()  # those seen so far that are neither quantized nor complex


def tensor_view(tensor, bint write, is_on_gpu):
    """The tensor's bytes, or their anchor if they are on a GPU.

    Returns None if its memory is there, but is not simply its values in order. If it has no memory
    to use, the error is torch's or says nothing, and finding the cause is left to the caller.
    """
    cdef bint on_host = tensor.is_cpu
    if not (on_host or tensor.is_cuda) or tensor.is_nested:
        raise RuntimeError
    dtype = tensor.dtype
    cdef bint is_real = dtype in _real_dtypes
    if not is_real:
        if tensor.is_quantized:  # the other unusual layouts have no storage
            raise RuntimeError
        if not (dtype.is_complex or str(dtype).startswith("torch.q")):
            _real_dtypes.add(dtype)
    cdef bint contiguous = tensor.is_contiguous()
    cdef Py_ssize_t nbytes = tensor.nbytes
    if not nbytes:
        return empty_view()
    storage = tensor.untyped_storage()
    if type(tensor) is not _Tensor and hasattr(tensor, "fake_mode"):
        raise RuntimeError  # before torch warns about asking for its address
    cdef uintptr_t address = tensor.data_ptr()
    cdef Py_ssize_t reach = nbytes if contiguous else _reach(tensor)
    anchor = anchor_storage(storage, address, reach, write, on_host)
    if not contiguous or tensor.is_neg() or (not is_real and tensor.is_conj()):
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
