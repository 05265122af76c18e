"""Looking over a value before msgspec encodes it, for what msgspec would get wrong without a word.

msgspec copies a memoryview whose memory has gone, goes on past any size until memory runs out,
takes a dict's items in the order of their storage, and leaves out an attrs class's private fields.
This runs for each message, so it reads containers and slots directly.

The layout of a Struct is private to msgspec. Reading its fields by name instead would take longer
than encoding them does. tests/base/test_private_parts.py fails if the layout changes.
"""

cimport cython
from cpython.dict cimport PyDict_Next
from cpython.memoryview cimport PyMemoryView_Check, PyMemoryView_GET_BUFFER
from cpython.object cimport Py_TYPE, PyObject, PyObject_TypeCheck, PyTypeObject
from cpython.sequence cimport PySequence_Fast_GET_ITEM, PySequence_Fast_GET_SIZE
from libc.stdint cimport int64_t

from aiordma._base.rules cimport Rule
from aiordma._base.traits cimport Traits, fields_of, rewritten, traits_of

from msgspec import Struct
from msgspec.msgpack import Ext

from .raw import check_views

cdef extern from *:
    """
    static inline int has_own_order(PyObject *dict) {
        return Py_TYPE(dict)->tp_iter != PyDict_Type.tp_iter;
    }
    /* The least that it takes in msgpack, or 0 if it is not a plain value. The types are exact,
       since numpy's strings and floats are subclasses that only the hook can encode. */
    static inline Py_ssize_t plain_size(PyObject *thing) {
        if (PyLong_CheckExact(thing)) return 1;
        if (PyFloat_CheckExact(thing)) return 9;
        if (PyUnicode_CheckExact(thing)) return 1 + PyUnicode_GET_LENGTH(thing);
        if (PyBytes_CheckExact(thing)) return 2 + PyBytes_GET_SIZE(thing);
        return thing == Py_None || PyLong_Check(thing);
    }
    /* The same, but a Struct of plain values counts too. Without a dict or a list of weak
       references, its fields are all that follows its header. */
    static PyTypeObject *struct_metaclass;
    static inline int is_bare_struct(PyTypeObject *kind) {
        if (Py_TYPE(kind) != struct_metaclass) return 0;
        return !(kind->tp_dictoffset | kind->tp_weaklistoffset);
    }
    static inline Py_ssize_t fields_size(PyObject *record) {
        PyObject **field = (PyObject **)(record + 1);
        PyObject **end = (PyObject **)((char *)record + Py_TYPE(record)->tp_basicsize);
        Py_ssize_t size, total = 1 + (end - field);  /* a byte for each, which is all for an int */
        for (; field < end; field++) {
            if (!*field) return 0;
            if (PyLong_CheckExact(*field)) continue;
            if (PyFloat_CheckExact(*field)) total += 8;
            else if (PyUnicode_CheckExact(*field)) total += PyUnicode_GET_LENGTH(*field);
            else if ((size = plain_size(*field))) total += size - 1;
            else return 0;
        }
        return total;
    }
    static inline Py_ssize_t flat_size(PyObject *thing) {
        return is_bare_struct(Py_TYPE(thing)) ? fields_size(thing) : plain_size(thing);
    }
    /* Returns the index of the next value that is not flat. Neighbours are mostly of one class. */
    static Py_ssize_t skip_flat_values(
        PyObject *list, Py_ssize_t index, PyObject *sought, int64_t *room
    ) {
        PyObject **items = PySequence_Fast_ITEMS(list);
        Py_ssize_t count = PySequence_Fast_GET_SIZE(list), size;
        int64_t total = 0;
        while (index < count && items[index] != sought && (size = flat_size(items[index]))) {
            PyTypeObject *kind = Py_TYPE(items[index]);
            Py_ssize_t first = index++;
            if (kind == &PyLong_Type || kind == &PyFloat_Type)
                while (index < count && Py_TYPE(items[index]) == kind) index++;
            total += size * (index - first);
            if (!sought && Py_TYPE(kind) == struct_metaclass)
                for (; index < count && Py_TYPE(items[index]) == kind; index++, total += size)
                    if (!(size = fields_size(items[index]))) break;
        }
        *room -= total;
        return index;
    }
    /* What a Struct holds at this offset, unless that is its dict or weak references. */
    static inline PyObject *field_at(PyObject *record, Py_ssize_t offset) {
        PyTypeObject *kind = Py_TYPE(record);
        if (offset == kind->tp_dictoffset || offset == kind->tp_weaklistoffset) return NULL;
        return *(PyObject **)((char *)record + offset);
    }
    """
    bint has_own_order(object)
    PyObject *field_at(object, Py_ssize_t)
    Py_ssize_t plain_size(PyObject *)
    PyTypeObject *struct_metaclass
    Py_ssize_t skip_flat_values(object, Py_ssize_t, PyObject *, int64_t *)
    void Py_EnterRecursiveCall(const char *) except *
    void Py_LeaveRecursiveCall()

cdef object _Ext = Ext
struct_metaclass = Py_TYPE(Struct)

cdef enum:
    UNCOUNTED_DEPTH = 16  # deeper than this, Python is asked whether the stack has room
    STOP = 1

cdef int64_t UNLIMITED = 1LL << 62


class TooLarge(Exception):
    """Its argument is the least size that the message would have."""


cdef struct Walk:
    int64_t room  # it stops once this is negative
    bint needs_rewriting, stops_at_hook
    PyObject *sought  # if set, it stops there, and checks nothing
    PyObject *trail  # a list, for the containers around `sought`


@cython.final
@cython.freelist(4)
cdef class Survey:
    """Looks over the values of one message: its item, and what hooks return for parts of that."""

    cdef int64_t limit, room

    def __cinit__(self, int64_t limit=UNLIMITED):
        self.limit = self.room = limit

    def prepare(self, value, Rule rule=None, /):
        """`value`, or a stand-in that msgspec encodes rightly.

        Raises:
            TooLarge: the values so far exceed the limit.
            ValueError: its `culprit` is the id of the part that cannot be sent.
        """
        cdef Walk walk = Walk(self.room, False, False, NULL, NULL)
        visit(<PyObject *>value, 0, &walk)
        self.room = walk.room
        if walk.room < 0:
            raise TooLarge(self.limit - walk.room)
        if rule is not None:
            rule.check(value)
        return rewritten(value, _needs_rewriting) if walk.needs_rewriting else value


cpdef bint is_plain(item, Rule rule, int64_t limit) except -1:
    """Whether `item` needs neither a hook nor a `Survey`. It raises ValueError as that does."""
    cdef Walk walk = Walk(limit, False, True, NULL, NULL)
    if visit(<PyObject *>item, 0, &walk) or walk.room < 0 or walk.needs_rewriting:
        return False
    if rule is not None:
        rule.check(item)
    return True


def _needs_rewriting(thing):
    cdef Walk walk = Walk(UNLIMITED, False, False, NULL, NULL)
    visit(<PyObject *>thing, 0, &walk)
    return walk.needs_rewriting


def trail_to(size_t sought, item):
    """The values from `item` down to the one whose id is `sought`. Empty if it is not there."""
    trail = []
    cdef Walk walk = Walk(UNLIMITED, False, False, <PyObject *>sought, <PyObject *>trail)
    visit(<PyObject *>item, 0, &walk)
    return trail[::-1]


def index_in(sequence, thing):
    """As `sequence.index(thing)`, but by identity."""
    cdef Py_ssize_t index
    for index, each in enumerate(sequence):
        if each is thing:
            return index
    raise ValueError("it is not there")


cdef inline int visit(PyObject *thing, int depth, Walk *walk) except -1:
    cdef Py_ssize_t size = plain_size(thing)
    walk.room -= size
    return 0 if size and thing != walk.sought else enter(<object>thing, depth + 1, walk)


cdef int enter(thing, int depth, Walk *walk) except -1:
    walk.room -= 1
    if depth <= UNCOUNTED_DEPTH and walk.room >= 0 and walk.sought == NULL:
        return search(thing, depth, walk)
    return enter_with_care(thing, depth, walk)


cdef int enter_with_care(thing, int depth, Walk *walk) except -1:
    cdef int outcome = STOP
    if walk.room >= 0 and <PyObject *>thing != walk.sought:
        Py_EnterRecursiveCall(" while serializing an object")
        try:
            outcome = search(thing, depth, walk)
        finally:
            Py_LeaveRecursiveCall()
    if outcome and walk.trail != NULL:
        (<list>walk.trail).append(thing)
    return outcome


cdef inline int search(thing, int depth, Walk *walk) except -1:
    if isinstance(thing, (list, tuple)):
        return search_list(thing, depth, walk)
    if isinstance(thing, dict):
        return search_dict(thing, depth, walk)
    if is_struct(thing):
        return search_struct(thing, depth, walk)
    return search_other(thing, depth, walk)


cdef inline int search_list(things, int depth, Walk *walk) except -1:
    cdef Py_ssize_t index = skip_flat_values(things, 0, walk.sought, &walk.room)
    while index < PySequence_Fast_GET_SIZE(things):
        if enter(<object>PySequence_Fast_GET_ITEM(things, index), depth + 1, walk):
            return STOP
        index = skip_flat_values(things, index + 1, walk.sought, &walk.room)
    return 0


cdef int search_dict(mapping, int depth, Walk *walk) except -1:
    cdef PyObject *key
    cdef PyObject *value
    cdef Py_ssize_t index = 0
    if type(mapping) is not dict and has_own_order(mapping) and not is_stored_in_order(mapping):
        walk.needs_rewriting = True
    while PyDict_Next(mapping, &index, &key, &value):
        if visit(key, depth, walk) or visit(value, depth, walk):
            return STOP
    return 0


cdef inline int search_struct(record, int depth, Walk *walk) except -1:
    cdef PyObject *value
    cdef Py_ssize_t offset = sizeof(PyObject)
    while offset < Py_TYPE(record).tp_basicsize:
        value = field_at(record, offset)
        if value != NULL and visit(value, depth, walk):
            return STOP
        offset += sizeof(PyObject *)
    return 0


cdef inline bint is_struct(thing) noexcept:
    """By its metaclass, which is quicker."""
    return PyObject_TypeCheck(<object>Py_TYPE(thing), struct_metaclass)


@cython.boundscheck(False)
cdef int search_other(thing, int depth, Walk *walk) except -1:
    if PyMemoryView_Check(thing):
        if walk.sought == NULL:
            try:
                check_views(thing)
            except ValueError as error:
                error.culprit = id(thing)
                raise
            walk.room -= PyMemoryView_GET_BUFFER(thing).len
        return 0
    if type(thing) is bytearray:
        walk.room -= len(<bytearray>thing)
        return 0
    cdef Traits traits = quick_traits_of(type(thing))
    if traits.names is not None and not traits.is_attrs:
        for name in traits.names:
            child = getattr(thing, name, None)
            if visit(<PyObject *>child, depth, walk):
                return STOP
        return 0
    if traits.is_attrs:
        walk.needs_rewriting |= traits.has_private_field
        children = fields_of(thing).values()
    elif isinstance(thing, (set, frozenset)):
        children = thing
    elif type(thing) is _Ext:
        children = (thing.data,)
    elif traits.is_enum:
        children = (thing._value_,)
    elif traits.is_known_to_msgspec:
        return 0
    else:
        if traits.is_array and walk.sought == NULL and not walk.stops_at_hook:
            walk.room -= array_size(thing)
        return walk.stops_at_hook
    for child in children:
        if visit(<PyObject *>child, depth, walk):
            return STOP
    return 0


def is_plain_array(thing):
    """Whether it is an array or tensor of no subclass but `Parameter`, which a survey counts."""
    return quick_traits_of(type(thing)).is_array


cpdef int64_t array_size(array) except -1:
    try:
        return min(<int64_t>array.nbytes, UNLIMITED >> 1)
    except RuntimeError:  # a sparse tensor has none, and is refused for that later
        return 0


cdef bint is_stored_in_order(mapping) except -1:
    """An `OrderedDict` keeps its order apart from its storage, and `move_to_end` changes only it."""
    cdef Py_ssize_t index = 0
    cdef PyObject *stored
    for key in mapping:
        if not PyDict_Next(mapping, &index, &stored, NULL) or stored != <PyObject *>key:
            return False
    return True


cdef Traits last_traits = traits_of(object)


cdef inline Traits quick_traits_of(kind):
    global last_traits
    if last_traits.kind is not kind:
        last_traits = traits_of(kind)
    return last_traits
