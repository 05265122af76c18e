cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Rule:
    cdef public Rule item, key, value
    cdef public tuple positions
    cdef public dict fields
    cdef public object owner, plan_for
    cdef dict plans
    cdef object harmless, last_class
    cdef tuple last_plan

    cdef int check(self, thing) except -1
    cdef int check_map(self, thing) except -1
    cdef int check_record(self, thing) except -1


cpdef bint is_plain(item, Rule rule, int64_t limit) except -1
