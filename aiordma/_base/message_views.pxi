# Part of raw.pyx: checking that each memoryview in a message is safe to read. msgspec copies a
# memoryview without calling any hook, so they must be found before it encodes.
# This runs for each message, so it reads containers and slots directly.

from msgspec import Struct
from msgspec.msgpack import Ext

cdef extern from *:
    """
    #include <structmember.h>

    static inline PyMemberDef *members_of(PyTypeObject *type) { return type->tp_members; }
    static inline int is_plain_value(PyObject *thing) {
        /* Exact types, since numpy's strings are subclasses that only the hook can encode. */
        return PyUnicode_CheckExact(thing) || PyLong_Check(thing) || PyBytes_CheckExact(thing)
            || PyFloat_CheckExact(thing) || thing == Py_None;
    }
    static inline Py_ssize_t skip_plain_values(PyObject *sequence, Py_ssize_t index) {
        PyObject **items = PySequence_Fast_ITEMS(sequence);
        Py_ssize_t size = PySequence_Fast_GET_SIZE(sequence);
        while (index < size && is_plain_value(items[index])) {
            PyTypeObject *plain = Py_TYPE(items[index]);
            while (++index < size && Py_TYPE(items[index]) == plain) {}
        }
        return index;
    }
    """
    ctypedef struct PyMemberDef:
        const char *name
        int type
        Py_ssize_t offset
    int T_OBJECT_EX
    PyMemberDef *members_of(PyTypeObject *)
    bint is_plain_value(PyObject *)
    Py_ssize_t skip_plain_values(object, Py_ssize_t)
    PyObject *_PyType_Lookup(PyTypeObject *, object)

cdef object _Struct = Struct, _Ext = Ext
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


cdef inline int _visit(PyObject *thing, int depth, bint *plain) except -1:
    if thing == NULL or is_plain_value(thing):
        return 0
    return _search(<object>thing, depth + 1, plain)


cdef int _search(thing, int depth, bint *plain) except -1:
    """Returns 1 to give up, on what is likely a cycle. The encoder reports those."""
    cdef PyTypeObject *kind = Py_TYPE(thing)
    cdef PyObject *key
    cdef PyObject *value
    cdef PyMemberDef *member
    cdef Py_ssize_t index = 0
    if depth > _MAX_DEPTH:
        plain[0] = False
        return 1
    if PyMemoryView_Check(thing):
        return _check_field(thing)
    if isinstance(thing, dict):
        plain[0] &= type(thing) is dict
        while PyDict_Next(thing, &index, &key, &value):
            if _visit(key, depth, plain) or _visit(value, depth, plain):
                return 1
        return 0
    if isinstance(thing, (list, tuple)):
        while True:
            index = skip_plain_values(thing, index)
            if index >= PySequence_Fast_GET_SIZE(thing):
                return 0
            if _visit(PySequence_Fast_GET_ITEM(thing, index), depth, plain):
                return 1
            index += 1
    if not PyObject_TypeCheck(thing, <PyTypeObject *>_Struct):
        plain[0] = False
        if type(thing) is _Ext:
            return _search(thing.data, depth + 1, plain)
        if not (
            _PyType_Lookup(kind, "__dataclass_fields__") or _PyType_Lookup(kind, "__attrs_attrs__")
        ):
            return 0
        fields = getattr(thing, "__dict__", None)
        if _visit(<PyObject *>fields, depth, plain):
            return 1
    while kind != NULL:  # each class lists only its own slots
        member = members_of(kind)
        while member != NULL and member.name != NULL:
            if member.type == T_OBJECT_EX:
                value = (<PyObject **>(<char *><PyObject *>thing + member.offset))[0]
                if _visit(value, depth, plain):
                    return 1
            member += 1
        kind = kind.tp_base
    return 0


cpdef bint check_views(item) except -1:
    """Raise ValueError if a memoryview in `item` cannot be read as it is. `culprit` is its id.

    Returns True if msgspec is sure to encode all of `item` without calling a hook.
    """
    cdef bint plain = True
    _visit(<PyObject *>item, 0, &plain)
    return plain


def encode_checked(encode_into, item, frame, offset):
    check_views(item)
    encode_into(item, frame, offset)
