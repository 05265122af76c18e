cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Plan:
    cdef object cls, further_check
    cdef tuple names, rules


@cython.final
cdef class Rule:
    cdef public Rule item, key, value
    cdef public tuple positions, tagged
    cdef public dict fields
    cdef public object owner, plan_for
    cdef dict plans
    cdef object harmless
    cdef Plan last_plan

    cdef inline int check(self, thing) except -1
    cdef int check_collection(self, things) except -1
    cdef inline int check_each(self, list things) except -1
    cdef int check_map(self, thing) except -1
    cdef int check_record(self, thing) except -1
    cdef Plan plan_of(self, thing)


cpdef bint is_plain(item, Rule rule, int64_t limit) except -1
