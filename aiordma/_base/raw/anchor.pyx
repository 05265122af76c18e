"""Checking that the memory behind an array, tensor or view is still there.

Such an object keeps its address when its memory is freed, resized or unmapped, and touching it then
would crash. An anchor follows it to the real owner of its memory, holds that, and can check it.
"""

import array
import mmap
import os
import sys
import weakref

cimport cython
from cpython.buffer cimport (
    PyBUF_FULL_RO, PyBUF_INDIRECT, PyBUF_SIMPLE, PyBUF_STRIDES, PyBUF_WRITABLE,
    PyBuffer_FillInfo, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_CheckBuffer,
    PyObject_GetBuffer,
)
from cpython.bytes cimport PyBytes_AS_STRING
from cpython.exc cimport PyErr_Fetch, PyErr_Restore
from cpython.memoryview cimport PyMemoryView_Check, PyMemoryView_FromObject, PyMemoryView_GET_BUFFER
from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport uintptr_t

from aiordma._base.raw.memory cimport Mapping, Memory, address_of, new_memory

from aiordma._base.errors import InUseError, NoViewError, UnusableMemoryError

cdef extern from *:
    """
    #include <errno.h>
    #include <linux/futex.h>
    #include <sys/syscall.h>
    #include <unistd.h>

    /* Where a load or a store would raise SIGSEGV or SIGBUS, a futex call returns EFAULT. The
       first call ORs in 0 atomically, and the second only compares. Neither waits. */
    static int would_fault(uintptr_t address, int write) {
        static int unused;
        uintptr_t word = address & ~(uintptr_t)3;
        long or_zero = FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 0x7a5);
        long result = write
            ? syscall(SYS_futex, &unused, (long)FUTEX_WAKE_OP_PRIVATE, 0L, 0L, word, or_zero)
            : syscall(SYS_futex, word, (long)FUTEX_CMP_REQUEUE_PRIVATE, 0L, 0L, &unused, 0L);
        return result < 0 && errno == EFAULT;
    }
    """
    bint would_fault(uintptr_t address, bint write)

cdef tuple _EXPORTERS = (bytes, bytearray, array.array, mmap.mmap)
cdef dict _modules = sys.modules
cdef object _ndarray = None, _Tensor = None

OUTSIDE = "its shape and strides reach outside the memory behind it, or that memory was resized"
_MOVED = "the tensor's storage or the array behind it has been freed, resized or moved"


cpdef bint is_array(thing) except -1:
    global _ndarray
    if _ndarray is None and "numpy" in _modules:
        _ndarray = getattr(_modules["numpy"], "ndarray", None)
    return _ndarray is not None and PyObject_TypeCheck(thing, <PyTypeObject *>_ndarray)


cpdef bint is_tensor(thing) except -1:
    global _Tensor
    if _Tensor is None and "torch" in _modules:
        _Tensor = getattr(_modules["torch"], "Tensor", None)
    return _Tensor is not None and PyObject_TypeCheck(thing, <PyTypeObject *>_Tensor)


cdef int _extent(Py_buffer *view, Extent *extent) except -1:
    """From the lowest byte that the strides reach to just past the highest."""
    cdef Py_ssize_t reach
    cdef uintptr_t *side
    extent.start = extent.end = <uintptr_t>view.buf
    if view.strides == NULL or not view.len:
        extent.end += view.len
        return 0
    extent.end += view.itemsize
    for axis in range(view.ndim):
        side = &extent.start if view.strides[axis] < 0 else &extent.end
        if multiply_overflows(view.shape[axis] - 1, view.strides[axis], &reach):
            raise UnusableMemoryError(OUTSIDE)
        if add_overflows(side[0], reach, side):
            raise UnusableMemoryError(OUTSIDE)
    return 0


cdef Extent _extent_of(exporter) except *:
    cdef Py_buffer view
    cdef Extent extent
    PyObject_GetBuffer(exporter, &view, PyBUF_STRIDES)  # with no format, so any dtype will do
    try:
        _extent(&view, &extent)
    finally:
        PyBuffer_Release(&view)
    return extent


cdef inline int _require_inside(Extent inner, uintptr_t start, uintptr_t end) except -1:
    if inner.start < start or inner.end > end:
        raise UnusableMemoryError(OUTSIDE)
    return 0


# torch does not say whose memory `frombuffer` was given. These slots remember some that was ours,
# each for as long as the object that torch holds lives. A miss costs only a probe.
cdef enum:
    _SLOTS = 251
cdef Extent _our_extents[_SLOTS]
cdef list _our_holders = [None] * _SLOTS


cdef int remember_as_ours(holder, uintptr_t start, Py_ssize_t nbytes) except -1:
    _our_holders[start % _SLOTS] = PyWeakref_NewRef(holder, None)
    _our_extents[start % _SLOTS] = Extent(start, start + nbytes)
    return 0


cdef bint _is_ours(uintptr_t start, uintptr_t end) except -1:
    cdef Extent known = _our_extents[start % _SLOTS]
    return known.start == start and end <= known.end and _our_holders[start % _SLOTS]() is not None


@cython.final
cdef class _CountedResize:
    """Stands in for the `resize_` of one torch storage, and counts its calls.

    FSDP resizes a storage to 0 and back. It often gets the same address, and torch keeps no trace.
    """

    def __call__(self, *arguments, **keywords):
        if os.getpid() in self.objectors.values():
            raise InUseError(
                "the tensor's storage cannot be resized while a peer's RDMA card can reach it; "
                "revoke the grant first"
            )
        self.calls += 1
        if (storage := self.storage()) is not None:
            return type(storage).resize_(storage, *arguments, **keywords)


@cython.final
@cython.freelist(16)
cdef class Anchor:
    """Keeps memory alive as far as its owner allows, and can tell when it has gone regardless.

    Each `Buffer`, and each view from `view_of`, has one. `check` raises where a copy would crash.
    """

    @property
    def start(self):
        """The address of the owner's memory."""
        return self.extent.start

    def notice_resizes(self):
        """Have any resize of its storage count as a move, since a card would keep the old pages."""
        if self.storage is None or self.resize is not None:
            return
        cdef _CountedResize resize = _CountedResize()
        resize.storage, resize.objectors = PyWeakref_NewRef(self.storage, None), {}
        if type(found := vars(self.storage).setdefault("resize_", resize)) is _CountedResize:
            self.resize, self.resizes_before = found, (<_CountedResize>found).calls

    @property
    def objectors(self):
        """After `notice_resizes`, a dict: its storage refuses a resize by any process id in it."""
        return None if self.resize is None else self.resize.objectors

    cpdef bint has_moved(self) except -1:
        """Once true it stays so, since pages pinned earlier are no longer the ones there."""
        cdef Extent now
        if self.storage is not None:
            now.start = self.storage.data_ptr()
            now.end = now.start + <uintptr_t>self.storage.nbytes()
            self.gone |= self.resize is not None and self.resize.calls != self.resizes_before
        elif self.array is not None:
            now = _extent_of(self.array)
        else:
            return False
        self.gone |= now.start != self.extent.start or now.end < self.extent.end
        return self.gone

    cpdef check(self, uintptr_t address, Py_ssize_t nbytes, bint write):
        """Raise unless this part of the memory can still be read, or written."""
        if self.has_moved():
            raise UnusableMemoryError(f"{_MOVED} since it was registered; register it again")
        self.probe(Extent(address, address + nbytes), write)

    def check_reach(self, uintptr_t address, Py_ssize_t nbytes):
        """Raise unless this range, which may exceed the one it was made for, is the owner's."""
        _require_inside(Extent(address, address + nbytes), self.extent.start, self.extent.end)
        self.check(address, nbytes, False)

    cdef int rest_on(self, owner, uintptr_t start, size_t nbytes, Extent used) except -1:
        self.allocation, self.extent = <uintptr_t><PyObject *>owner, Extent(start, start + nbytes)
        return _require_inside(used, start, start + nbytes)

    cdef int probe(self, Extent used, bint write) except -1:
        if not self.foreign or used.start == used.end:
            return 0
        cdef uintptr_t last = used.end - 1
        cdef bint one_page = used.start >> 12 == last >> 12
        if not (would_fault(last, write) or (not one_page and would_fault(used.start, write))):
            return 0
        if write and not (would_fault(last, False) or would_fault(used.start, False)):
            raise UnusableMemoryError("the memory is read-only, and it would have to be written to")
        raise UnusableMemoryError(
            "the memory is not mapped: its mapping was closed, or the file behind it truncated"
        )

    cdef int rest_on_storage(self, storage, Extent used, bint on_host) except -1:
        cdef uintptr_t size = storage.nbytes(), start = storage.data_ptr()
        if not size:
            raise UnusableMemoryError(
                "the tensor's storage has been freed (resized to 0, as FSDP does between uses)"
            )
        if not start:
            raise UnusableMemoryError("the tensor has no memory of its own")
        self.rest_on(storage, start, size, used)
        self.storage = storage
        # One that torch cannot resize came from numpy, a buffer or a file.
        self.foreign = on_host and not _is_ours(start, start + size) and not storage.resizable()
        return 0

    cdef int rest_on_owner(self, thing, Extent used) except -1:
        """Follow `thing` to what owns its memory, and require that `used` lies inside that."""
        cdef Memory memory
        cdef Anchor other
        cdef Extent whole
        cdef Py_buffer *exported
        while True:
            if type(thing) is memoryview:
                thing = thing.obj
            elif type(thing) is Mapping:
                mapping = <Mapping>thing
                return self.rest_on(mapping, <uintptr_t>mapping.start, mapping.nbytes, used)
            elif type(thing) is Anchor:
                other = <Anchor>thing
                if other.has_moved():
                    raise UnusableMemoryError(_MOVED)
                self.storage, self.array, self.tensor = other.storage, other.array, other.tensor
                self.extent, self.foreign = other.extent, other.foreign
                self.allocation = other.allocation
                return 0
            elif isinstance(thing, Memory):
                memory = <Memory>thing
                _require_inside(used, memory._address, memory._address + memory._nbytes)
                thing = memory._owner
                if thing is None and isinstance(memory, Closable):
                    thing = (<Closable>memory).kept
            elif type(thing) is bytes:  # it cannot change, so holding it is enough
                self.export = thing
                return self.rest_on(thing, <uintptr_t>PyBytes_AS_STRING(thing), len(thing), used)
            elif type(thing) is bytearray:
                break
            elif is_array(thing):
                if thing.flags.owndata:
                    self.array, whole = thing, used if thing is self.held else _extent_of(thing)
                    return self.rest_on(thing, whole.start, whole.end - whole.start, used)
                thing = thing.base
            elif is_tensor(thing):
                self.tensor = thing
                return self.rest_on_storage(thing.untyped_storage(), used, True)
            elif isinstance(thing, _EXPORTERS):
                self.foreign = isinstance(thing, mmap.mmap)
                break
            elif type(thing).__name__ == "DummyArray":  # numpy's as_strided puts one in between
                thing = getattr(thing, "base", None)
            else:  # a library may name anything as an array's base, so its size proves nothing
                self.foreign = True
                return 0
        try:
            self.export = PyMemoryView_FromObject(thing)
        except ValueError:
            raise UnusableMemoryError("the mapping behind it has been closed") from None
        exported = PyMemoryView_GET_BUFFER(self.export)
        return self.rest_on(thing, <uintptr_t>exported.buf, exported.len, used)


cdef class Closable(Memory):
    """Memory that can be let go of early, but not from under an array or tensor made of it.

    Some consumers release their view at once and go on using the address. `torch.frombuffer` and
    `numpy.ndarray(buffer=memoryview(...))` keep the view's `obj`, so that is an `_Export`, which
    keeps the memory. `numpy.ndarray(buffer=...)` keeps only this object, so then this does.
    """

    def _stand_for(self, list parts, Py_ssize_t nbytes):
        self._parts, self._nbytes = parts, nbytes

    def __getbuffer__(self, Py_buffer *view, int flags):
        if self._owner is None:
            raise ValueError("the buffer is closed")
        if self._parts is not None:
            raise NoViewError("the buffer was made of a list, so it has no single view")
        if self._gpu is not None:
            raise BufferError("the buffer is on a GPU, so it has no host view")
        cdef bint write = (flags & PyBUF_WRITABLE) != 0 and not self._readonly
        self._anchor.check(self._address, self._nbytes, write)
        cdef _Export export = _Export.__new__(_Export)
        export._address, export._nbytes = self._address, self._nbytes
        export._owner, export._readonly, export.source = self._owner, self._readonly, self
        cdef Anchor anchor = self._anchor
        if write and not anchor.foreign and anchor.storage is None and anchor.array is None:
            remember_as_ours(export, self._address, self._nbytes)
        PyBuffer_FillInfo(view, export, <void *>self._address, self._nbytes, self._readonly, flags)
        view.internal = <void *>export  # marks the one view that counts
        self._exports += 1
        # These are how memoryview, files, sockets and torch ask. numpy asks for a contiguous view.
        if flags != PyBUF_FULL_RO and flags != PyBUF_SIMPLE and flags != PyBUF_WRITABLE:
            self.kept = self._owner

    cdef void view_released(self) noexcept:
        self._exports -= 1
        if self._closing:
            self._close_if_unused()


@cython.no_gc_clear  # a view in a garbage cycle still needs `source` when it is released
cdef class _Export(Memory):
    cdef Closable source

    def __releasebuffer__(self, Py_buffer *view):
        cdef PyObject *kind
        cdef PyObject *error
        cdef PyObject *traceback
        if view.internal != NULL:
            PyErr_Fetch(&kind, &error, &traceback)  # views are released during unwinding too
            self.source.view_released()
            PyErr_Restore(kind, error, traceback)


cdef Anchor _anchor(exporter, Py_buffer *view, bint write):
    cdef Anchor anchor = Anchor.__new__(Anchor)
    cdef Extent used
    anchor.held = exporter
    if view.len and view.suboffsets == NULL:
        _extent(view, &used)
        anchor.rest_on_owner(exporter, used)
        anchor.probe(used, write and not view.readonly)
    return anchor


cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject *)


def is_unshared(view):
    """Whether it is certain that nothing but `view`, from `view_of`, can reach that memory."""
    cdef Anchor anchor = anchor_of(view)
    if anchor.foreign or anchor.export is not None:
        return False
    if anchor.held is None:
        return anchor.storage is not None and _storage_is_unshared(anchor)
    link = anchor.held
    while is_array(link):
        # One reference is `link`, and one the anchor's or a view's. The anchor names the owner too.
        if references(<PyObject *>link) != 2 + (link is anchor.array):
            return False
        if weakref.getweakrefcount(link):
            return False
        if link is anchor.array:
            return True
        link = link.base
    return False


cdef bint _storage_is_unshared(Anchor anchor) except -1:
    """torch has no public way to ask whether any tensor uses a storage."""
    use_count = getattr(_modules["torch"]._C, "_storage_Use_Count", None)
    return (
        references(<PyObject *>anchor.storage) == 1
        and use_count is not None
        and use_count(anchor.storage._cdata) == 1  # so no tensor is left that uses it
        and anchor.storage.resizable()  # so it is torch's own, and not numpy's or a file's
        and not anchor.storage.is_shared()
        and not weakref.getweakrefcount(anchor.storage)
    )


cpdef view_of(uintptr_t address, Py_ssize_t nbytes, Anchor anchor, bint readonly=False):
    """A flat view that keeps `anchor` alive. `anchor_of` finds it again."""
    return PyMemoryView_FromObject(new_memory(address, nbytes, anchor, readonly))


cpdef anchor_of(view):
    return (<Memory?>view.obj)._owner


def has_moved(list parts not None):
    """Whether the memory behind any of them is gone. Only a view from `view_of` can tell."""
    checked = None
    for part in parts:
        if type(part) is memoryview and type(memory := part.obj) is Memory:
            owner = (<Memory>memory)._owner
            if owner is not checked and type(owner) is Anchor and (<Anchor>owner).has_moved():
                return True
            checked = owner
    return False


cpdef tensor_behind(thing):
    """The tensor that an anchor, a `Buffer`, a view or an array was made of, or None."""
    while thing is not None:
        if type(thing) is Anchor:
            return (<Anchor>thing).tensor
        if type(thing) is memoryview:
            thing = thing.obj
        elif isinstance(thing, Closable):
            thing = (<Closable>thing)._anchor
        elif isinstance(thing, Memory):
            thing = (<Memory>thing)._owner
        elif is_array(thing):
            thing = thing.base
        else:
            return thing if is_tensor(thing) else None
    return None


def start_of(view):
    """The address of a flat view, on the host or a GPU."""
    return address_of(view) if PyObject_CheckBuffer(view) else view.address


def allocation_of(view):
    """Equal for living flat views that lie in one allocation. None if it is unknown."""
    cdef Anchor anchor = anchor_of(view) if PyMemoryView_Check(view) else view.anchor
    return <object>anchor.allocation if anchor is not None and anchor.allocation else None


cpdef empty_view():
    return view_of(<uintptr_t>PyBytes_AS_STRING(b""), 0, Anchor.__new__(Anchor))


def checked_view(exporter, bint write):
    """The bytes of an array or buffer. None if it offers none, or they are not C-contiguous."""
    if is_array(exporter):
        if exporter.dtype.hasobject:
            raise UnusableMemoryError("an array of objects holds pointers, not data")
    elif not PyObject_CheckBuffer(exporter):
        return None
    elif isinstance(exporter, Memory) and (<Memory>exporter)._gpu is not None:
        return None
    else:
        try:
            exporter = PyMemoryView_FromObject(exporter)  # our own, so nothing else releases it
        except (BufferError, TypeError, ValueError):
            if hasattr(exporter, "__dlpack__"):  # which also serves for GPUs and for bfloat16
                return None
            raise
        refuse_pointers(exporter)
    cdef Py_buffer view
    PyObject_GetBuffer(exporter, &view, PyBUF_INDIRECT)
    try:
        if not view.len:
            return empty_view()
        anchor = _anchor(exporter, &view, write)
        if not PyBuffer_IsContiguous(&view, b"C"):
            return None
        return view_of(<uintptr_t>view.buf, view.len, anchor, view.readonly)
    finally:
        PyBuffer_Release(&view)


cpdef refuse_pointers(view):
    if not PyMemoryView_Check(view):
        raise TypeError("expected a memoryview")
    cdef const char *format = PyMemoryView_GET_BUFFER(view).format
    cdef bint in_name = False  # a field's name stands between colons
    while format != NULL and format[0]:
        in_name ^= format[0] == b":"
        if format[0] == b"O" and not in_name:
            raise UnusableMemoryError("an array of objects holds pointers, not data")
        format += 1


def check_views(thing):
    """Raise ValueError unless the memoryview can be read as it is."""
    try:
        view = PyMemoryView_FromObject(thing)  # raises if it has been released
        refuse_pointers(view)
        _anchor(view, PyMemoryView_GET_BUFFER(view), False)
        if not PyBuffer_IsContiguous(PyMemoryView_GET_BUFFER(view), b"C"):
            raise UnusableMemoryError("the memoryview is not contiguous; send bytes(view)")
    finally:
        view = None  # or a traceback would keep the memory from being closed
