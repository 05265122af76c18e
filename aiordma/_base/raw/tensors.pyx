"""Tensors as raw memory: taking over what is in a DLPack capsule, and checking and making torch's.

The structs have the layout that DLPack fixes for all of version 1, and for the form before it.
"""

import sys

cimport cython
from cpython.exc cimport PyErr_Clear
from cpython.pycapsule cimport (
    PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New, PyCapsule_SetName,
)
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc

from aiordma._base.raw.anchor cimport (
    OUTSIDE, Anchor, Extent, add_overflows, empty_view, is_tensor, multiply_overflows,
    remember_as_ours, view_of,
)
from aiordma._base.raw.memory cimport Memory, Received

from aiordma._base.errors import UnusableMemoryError

cdef extern from "Python.h":
    bint Py_IsInitialized() nogil

ctypedef void (*Deleter)(void *) noexcept nogil

cdef struct Layout:
    uintptr_t data
    int32_t device_type
    int32_t device_index
    int32_t ndim
    uint8_t type_code
    uint8_t bits
    uint16_t lanes
    int64_t *shape
    int64_t *strides  # in items; NULL stands for C order
    uint64_t offset

cdef struct Legacy:
    Layout layout
    void *context
    Deleter deleter

cdef struct Versioned:
    uint32_t major
    uint32_t minor
    void *context
    Deleter deleter
    uint64_t flags
    Layout layout

cdef enum:
    _FLAG_READ_ONLY = 1
    _FLAG_COPIED = 2
    _TYPE_UNSIGNED = 1
    _TYPE_HANDLE = 3
    _TYPE_COMPLEX = 5
    _DEVICE_CPU = 1
    _DEVICE_CUDA = 2


@cython.final
cdef class CapsuleMemory:
    """What was in a DLPack capsule. Its producer keeps the memory until this is dropped."""

    cdef void *managed
    cdef Deleter deleter
    cdef readonly uintptr_t address
    cdef readonly Py_ssize_t nbytes
    cdef readonly int device_type, device_index
    cdef readonly bint contiguous, versioned, readonly, copied

    def __cinit__(self, capsule):
        cdef Versioned *versioned
        cdef Legacy *legacy
        # Once renamed, a capsule leaves calling the deleter to us.
        if PyCapsule_IsValid(capsule, "dltensor_versioned"):
            versioned = <Versioned *>PyCapsule_GetPointer(capsule, "dltensor_versioned")
            PyCapsule_SetName(capsule, "used_dltensor_versioned")
            self.managed, self.deleter, self.versioned = versioned, versioned.deleter, True
            if versioned.major != 1:  # nothing after the deleter need be where it was
                raise UnusableMemoryError(
                    f"it uses DLPack {versioned.major}.{versioned.minor}, and aiordma knows 1.x"
                )
            self.readonly = (versioned.flags & _FLAG_READ_ONLY) != 0
            self.copied = (versioned.flags & _FLAG_COPIED) != 0
            self.measure(&versioned.layout)
        elif PyCapsule_IsValid(capsule, "dltensor"):
            legacy = <Legacy *>PyCapsule_GetPointer(capsule, "dltensor")
            PyCapsule_SetName(capsule, "used_dltensor")
            self.managed, self.deleter = legacy, legacy.deleter
            self.measure(&legacy.layout)
        else:
            raise UnusableMemoryError(
                f"its __dlpack__ gave a {type(capsule).__name__}, not an unused DLPack capsule"
            )

    def __dealloc__(self):
        if self.deleter != NULL:
            self.deleter(self.managed)

    cdef int measure(self, Layout *layout) except -1:
        cdef Py_ssize_t count = 1, bits = layout.bits * <Py_ssize_t>layout.lanes
        cdef uintptr_t end
        cdef int axis
        self.device_type, self.device_index = layout.device_type, layout.device_index
        self.contiguous = True
        if layout.type_code == _TYPE_HANDLE:
            raise UnusableMemoryError("an array of handles holds pointers, not data")
        if not bits or bits % 8:  # some libraries pack these and some pad them
            raise UnusableMemoryError(f"its items have {bits} bits; view them as bytes first")
        if layout.ndim < 0 or (layout.ndim and layout.shape == NULL):
            raise UnusableMemoryError("its DLPack capsule has no shape")
        for axis in range(layout.ndim):
            if not layout.shape[axis]:
                return 0
        for axis in reversed(range(layout.ndim)):
            if layout.strides != NULL and layout.shape[axis] != 1:
                self.contiguous &= layout.strides[axis] == count
            if layout.shape[axis] < 0 or multiply_overflows(count, layout.shape[axis], &count):
                raise UnusableMemoryError(OUTSIDE)
        if not layout.data:
            raise UnusableMemoryError("it has no memory of its own")
        self.address = layout.data + layout.offset
        if (
            self.address < layout.data
            or multiply_overflows(count, bits // 8, &self.nbytes)
            or add_overflows(self.address, self.nbytes, &end)
        ):
            raise UnusableMemoryError(OUTSIDE)
        return 0

    def host_view(self, bint readonly, bint write):
        """For contiguous memory on the host. The view keeps it alive."""
        cdef Anchor anchor = Anchor.__new__(Anchor)
        anchor.held, anchor.foreign = self, True
        anchor.probe(Extent(self.address, self.address + self.nbytes), write)
        return view_of(self.address, self.nbytes, anchor, readonly)

    def as_bytes(self):
        """A capsule of contiguous memory as unsigned bytes, which any version of torch can take."""
        cdef Layout layout = Layout(
            self.address, self.device_type, self.device_index,
            1, _TYPE_UNSIGNED, 8, 1, NULL, NULL, 0,
        )
        return _capsule_of(layout, (self.nbytes,), self)


cdef _capsule_of(Layout layout, tuple shape, owner):
    """A capsule of contiguous memory, whose consumer keeps `owner` alive."""
    cdef Legacy *offer = <Legacy *>malloc(sizeof(Legacy) + len(shape) * sizeof(int64_t))
    cdef Py_ssize_t axis
    if offer == NULL:
        raise MemoryError
    layout.ndim, layout.shape = len(shape), <int64_t *>(offer + 1)
    offer[0] = Legacy(layout, <void *>owner, _end_offer)
    Py_INCREF(owner)
    try:
        for axis in range(layout.ndim):
            layout.shape[axis] = shape[axis]
        return PyCapsule_New(offer, "dltensor", _end_offer_if_unused)
    except BaseException:
        _end_offer(offer)
        raise


cdef void _end_offer(void *offer) noexcept nogil:
    """A consumer may call this from any thread, and after Python has ended."""
    if Py_IsInitialized():
        with gil:
            Py_DECREF(<object>(<Legacy *>offer).context)
    free(offer)


cdef void _end_offer_if_unused(object capsule) noexcept:
    if PyCapsule_IsValid(capsule, "dltensor"):
        _end_offer(PyCapsule_GetPointer(capsule, "dltensor"))


# torch. A list of a thousand tensors comes through here in one call, and each question to torch
# costs 50 to 100 ns, so none is asked that another has answered.

ctypedef int (*Describe)(void *tensor, Layout *layout) noexcept

cdef struct Exchange:  # the table of C functions that DLPack lets an array's class offer
    uint32_t major
    uint32_t minor
    void *others[4]
    Describe describe

cdef Describe _describe = NULL
cdef object _Tensor = None, _Parameter = None, _from_dlpack = None


cdef int _look_at_torch() except -1:
    global _describe, _Tensor, _Parameter, _from_dlpack
    cdef Exchange *exchange
    torch = sys.modules["torch"]
    table = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)  # older versions have none
    if PyCapsule_IsValid(table, "dlpack_exchange_api"):
        exchange = <Exchange *>PyCapsule_GetPointer(table, "dlpack_exchange_api")
        _describe = exchange.describe if exchange.major == 1 else NULL
    # It is private, but `torch.from_dlpack`, which calls it, adds a third to making a tensor.
    _from_dlpack = torch._C._from_dlpack
    _Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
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
        remember_as_ours(memory, layout.data, memory._nbytes - offset)
    return _from_dlpack(_capsule_of(layout, shape, memory))
