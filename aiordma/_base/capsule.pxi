# Part of raw.pyx: taking over the memory in a DLPack capsule, and offering it again as flat bytes.
# The structs have the layout that DLPack fixes for all of version 1, and for the form before it.

from cpython.pycapsule cimport (
    PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New, PyCapsule_SetName,
)
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc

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
@cython.auto_pickle(False)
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
                raise UnusableMemoryError(_OUTSIDE)
        if not layout.data:
            raise UnusableMemoryError("it has no memory of its own")
        self.address = layout.data + layout.offset
        if (
            self.address < layout.data
            or multiply_overflows(count, bits // 8, &self.nbytes)
            or add_overflows(self.address, self.nbytes, &end)
        ):
            raise UnusableMemoryError(_OUTSIDE)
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
            self.address, self.device_type, self.device_index, 1, _TYPE_UNSIGNED, 8, 1, NULL, NULL, 0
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
