"""Learning when numpy or torch frees an allocation, before its address can be used again.

An address, a size and even the identity of an array do not prove that its pages are the same:
`resize`, `__setstate__` and compiled code all replace them under a living object. But each
allocation names the function that will free it, so `notes_on` puts one of ours in front of that.
It holds no reference, so the program can do with its memory all that it could before.

Only memory from the default allocators is watched, and only where their structs are as expected.
Neither library has a public way to do this. tests/base/test_private_parts.py fails if one changes.
"""

import os
import sys

from cpython.exc cimport PyErr_Fetch, PyErr_Restore
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport uint8_t, uint64_t, uintptr_t
from libc.string cimport strcmp

cdef extern from "Python.h":
    bint Py_IsInitialized() nogil

cdef dict _notes = {}  # by the address of each allocation that is watched
os.register_at_fork(after_in_child=_notes.clear)


def notes_on(anchor):
    """A dict that is dropped just before the anchor's host memory is freed, resized or moved.

    It is None if there is no way to learn of that, or if it has happened already.
    """
    cdef uintptr_t start = anchor.start
    if anchor.has_moved():
        return None
    if (array := anchor.array) is not None:
        is_watched = _watch_array(<Array *><PyObject *>array, start)
    elif (storage := anchor.storage) is not None:
        is_watched = _watch_storage(<Storage *><uintptr_t>storage._cdata, start)
    else:
        return None
    return _notes.setdefault(start, {}) if is_watched else None


cdef void _forget(void *start) noexcept with gil:
    cdef PyObject *kind
    cdef PyObject *error
    cdef PyObject *traceback
    PyErr_Fetch(&kind, &error, &traceback)  # memory is freed during unwinding too
    while _notes.pop(<uintptr_t>start, None) is not None:
        pass  # dropping them may have let another thread run, and make new ones
    PyErr_Restore(kind, error, traceback)


# numpy: `PyDataMem_Handler` and `PyArrayObject_fields`, which are part of its ABI from 1.22.

cdef struct Handler:
    char name[127]
    uint8_t version
    void *context
    void *malloc
    void *calloc
    void *(*realloc)(void *context, void *start, size_t nbytes) noexcept nogil
    void (*free)(void *context, void *start, size_t nbytes) noexcept nogil

cdef struct Array:
    PyObject head
    uintptr_t data
    void *others[8]
    PyObject *handler  # a capsule

cdef Handler _numpys_handler, _our_handler
cdef object _numpys_capsule = None
cdef object _our_capsule = PyCapsule_New(&_our_handler, "mem_handler", NULL)
Py_INCREF(_our_capsule)  # arrays may outlive this module


cdef void *_realloc_array(void *context, void *start, size_t nbytes) noexcept nogil:
    if Py_IsInitialized():
        _forget(start)
    return _numpys_handler.realloc(context, start, nbytes)


cdef void _free_array(void *context, void *start, size_t nbytes) noexcept nogil:
    if Py_IsInitialized():
        _forget(start)
    _numpys_handler.free(context, start, nbytes)


cdef bint _watch_array(Array *array, uintptr_t start) except -1:
    if array.data != start or (_numpys_capsule is None and not _learn_handler(array)):
        return False
    if array.handler == <PyObject *>_numpys_capsule:
        Py_INCREF(_our_capsule)
        Py_XDECREF(array.handler)
        array.handler = <PyObject *>_our_capsule
    return array.handler == <PyObject *>_our_capsule


cdef bint _learn_handler(Array *array) except -1:
    global _numpys_capsule, _numpys_handler, _our_handler
    numpy = sys.modules["numpy"]
    if numpy.__version__[:2] not in ("1.", "2.") or numpy.ndarray.__basicsize__ < sizeof(Array):
        return False
    if array.handler == NULL or not PyCapsule_IsValid(<object>array.handler, "mem_handler"):
        return False
    cdef Handler *handler = <Handler *>PyCapsule_GetPointer(<object>array.handler, "mem_handler")
    if handler.version != 1 or strcmp(handler.name, "default_allocator"):
        return False
    _numpys_handler = _our_handler = handler[0]
    _our_handler.realloc, _our_handler.free = _realloc_array, _free_array
    _numpys_capsule = <object>array.handler
    return True


# torch: the start of `c10::StorageImpl`. That is no ABI, so a deleter is replaced only where it is
# known by its value, and lies between two copies of the memory's address.

ctypedef void (*Deleter)(void *start) noexcept nogil

cdef struct Storage:
    void *methods
    uint64_t references
    uintptr_t data
    Deleter deleter
    uintptr_t context

cdef Deleter _torchs_deleter = NULL


cdef void _free_storage(void *start) noexcept nogil:
    if Py_IsInitialized():
        _forget(start)
    _torchs_deleter(start)


cdef bint _watch_storage(Storage *storage, uintptr_t start) except -1:
    if _torchs_deleter == NULL:
        _learn_deleter()
    if _torchs_deleter == NULL or not storage.data == storage.context == start:
        return False
    if storage.deleter == _torchs_deleter:
        storage.deleter = _free_storage
    return storage.deleter == _free_storage


cdef int _learn_deleter() except -1:
    global _torchs_deleter
    sample = sys.modules["torch"].UntypedStorage(1, device="cpu")
    cdef Storage *storage = <Storage *><uintptr_t>sample._cdata
    if storage.data == storage.context == <uintptr_t>sample.data_ptr():
        _torchs_deleter = storage.deleter
    return 0
