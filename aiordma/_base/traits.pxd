cimport cython

cdef object Enum, Struct, UNSET
cdef dict _known


@cython.final
cdef class Traits:
    cdef object kind
    cdef tuple names
    cdef bint is_attrs, has_private_field, is_enum, is_known_to_msgspec, is_array


@cython.locals(traits=Traits)
cdef Traits traits_of(kind)

@cython.locals(traits=Traits)
cpdef dict fields_of(record)

cdef rewritten(thing, is_wrong)
cdef _checked_key(key, is_wrong)
