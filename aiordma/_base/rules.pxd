cimport cython

cdef object _STRUCT_METACLASS
cdef Py_ssize_t _KEPT_CLASSES


@cython.final
cdef class _Plan:
    cdef object cls, further_check
    cdef tuple names, rules


@cython.final
cdef class Rule:
    cdef public Rule item, key, value
    cdef public tuple positions, tagged
    cdef public dict fields
    cdef public object owner, plan_for
    cdef dict _plans
    cdef _Plan _last_plan
    cdef object _harmless

    cdef check(self, thing)

    @cython.locals(rule=Rule, index=Py_ssize_t)
    cdef _check_collection(self, things)

    cdef inline _check_each(self, list things)

    @cython.locals(rule=Rule)
    cdef _check_map(self, thing)

    @cython.locals(plan=_Plan, rule=Rule, index=Py_ssize_t)
    cdef _check_record(self, thing)


cdef bint _is_scalar(thing) noexcept
