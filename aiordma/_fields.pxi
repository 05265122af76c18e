# msgspec copies a memoryview without calling any hook, so those in a message are found beforehand.
# This runs for each message, so it reads containers directly and calls none of the program's code.

from msgspec import Struct

cdef extern from *:
    """
    #include <structmember.h>

    static inline PyMemberDef *members_of(PyTypeObject *type) { return type->tp_members; }
    static inline int is_plain_value(PyObject *thing) {
        return thing == Py_None || PyFloat_CheckExact(thing) || PyType_HasFeature(Py_TYPE(thing),
            Py_TPFLAGS_LONG_SUBCLASS | Py_TPFLAGS_UNICODE_SUBCLASS | Py_TPFLAGS_BYTES_SUBCLASS);
    }
    """
    ctypedef struct PyMemberDef:
        const char *name
        int type
        Py_ssize_t offset
    int T_OBJECT_EX
    PyMemberDef *members_of(PyTypeObject *)
    bint is_plain_value(PyObject *)
    PyObject *_PyType_Lookup(PyTypeObject *, object)

cdef object _Struct = Struct
cdef enum:
    _MAX_DEPTH = 500


cdef int _check_field(thing) except -1:
    try:
        view = PyMemoryView_FromObject(thing)  # raises if it has been released
        refuse_pointers(view)
        _anchor(view, PyMemoryView_GET_BUFFER(view), False)
        if not PyBuffer_IsContiguous(PyMemoryView_GET_BUFFER(view), b"C"):
            raise UnusableMemoryError("the memoryview is not contiguous; send bytes(view)")
    except ValueError as error:
        error.culprit = id(thing)
        raise
    finally:
        view = None  # or a traceback would keep the memory from being closed
    return 0


cdef inline int _visit(PyObject *thing, int depth) except -1:
    return 0 if thing == NULL or is_plain_value(thing) else _search(<object>thing, depth + 1)


cdef int _search(thing, int depth) except -1:
    """Returns 1 to give up, on what is likely a cycle. The encoder reports those."""
    cdef PyTypeObject *kind = Py_TYPE(thing)
    cdef PyObject *value
    cdef PyMemberDef *member
    cdef Py_ssize_t index = 0
    if depth > _MAX_DEPTH:
        return 1
    if PyMemoryView_Check(thing):
        return _check_field(thing)
    if isinstance(thing, dict):
        while PyDict_Next(thing, &index, NULL, &value):
            if _visit(value, depth):
                return 1
        return 0
    if isinstance(thing, (list, tuple)):
        while index < PySequence_Fast_GET_SIZE(thing):
            if _visit(PySequence_Fast_GET_ITEM(thing, index), depth):
                return 1
            index += 1
        return 0
    if not PyObject_TypeCheck(thing, <PyTypeObject *>_Struct):
        if not (
            _PyType_Lookup(kind, "__dataclass_fields__") or _PyType_Lookup(kind, "__attrs_attrs__")
        ):
            return 0
        fields = getattr(thing, "__dict__", None)
        if _visit(<PyObject *>fields, depth):
            return 1
    while kind != NULL:  # each class lists only its own slots
        member = members_of(kind)
        while member != NULL and member.name != NULL:
            if member.type == T_OBJECT_EX:
                if _visit((<PyObject **>(<char *><PyObject *>thing + member.offset))[0], depth):
                    return 1
            member += 1
        kind = kind.tp_base
    return 0


def check_views(item):
    """Raise ValueError if a memoryview in `item` cannot be read as it is. `culprit` is its id."""
    _visit(<PyObject *>item, 0)


def encode_checked(encode_into, item, frame, offset):
    _visit(<PyObject *>item, 0)
    encode_into(item, frame, offset)
