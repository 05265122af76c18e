# Part of survey.pyx: holding a value to the rules that dropped_fields.py makes of a message's type.


@cython.final
cdef class Rule:
    """Refuses a value with more than the type has room for at one place. Only `Survey` calls it.

    An attribute is None where there is nothing to check.

    Attributes:
        item, key, value: The rules for the members of a list or set, and of a dict.
        positions, fields: The rule for each field, if a list or a dict here is read as a record.
        owner: That record's name.
        tagged: For a dict that is read as a tagged Struct: the tag's key, and each tag's rule.
        plan_for: Takes a value of any other class than those, and raises if that class has too many
            fields. Returns the rule for each attribute to check, and perhaps a further check.
    """

    def __init__(self):
        self.plans = {}

    cdef inline int check(self, thing) except -1:
        if type(thing) is self.harmless or plain_size(<PyObject *>thing):
            return 0
        if type(thing) is list and self.item is not None:
            return self.item.check_each(<list>thing)
        if isinstance(thing, dict):
            return self.check_map(thing)
        if not is_struct(thing) and isinstance(thing, (list, tuple, set, frozenset)):
            return self.check_collection(thing)
        return self.plan_for is not None and self.check_record(thing)

    cdef int check_collection(self, things) except -1:
        cdef Rule rule
        if self.item is not None:
            return self.item.check_each(list(things))
        if self.positions is None or not isinstance(things, (list, tuple)):
            return 0
        if len(things) > len(self.positions):
            raise dropped(things, f"its item {len(self.positions)}", self.owner)
        for index in range(len(things)):
            if (rule := self.positions[index]) is not None:
                rule.check(things[index])
        is_named = type(things) is not list and type(things) is not tuple
        return is_named and self.plan_for is not None and self.check_record(things)

    cdef inline int check_each(self, list things) except -1:
        cdef Py_ssize_t index = 0
        while index < PyList_GET_SIZE(things):
            if PyList_GET_ITEM(things, index).ob_type != <PyTypeObject *>self.harmless:
                self.check(things[index])
            index += 1
        return 0

    cdef int check_map(self, thing) except -1:
        cdef Rule rule
        if self.tagged is not None:
            tag_field, rules = self.tagged
            for tag, rule in rules:
                if thing.get(tag_field) == tag:
                    return rule.check_map(thing)
        if self.fields is None and self.key is None and self.value is None:
            return 0
        for key, value in thing.items():
            rule = self.value
            if self.fields is not None:
                if key not in self.fields:
                    raise dropped(thing, f"its key {key!r}", self.owner)
                rule = self.fields[key]
            elif self.key is not None:
                self.key.check(key)
            if rule is not None:
                rule.check(value)
        return 0

    @cython.boundscheck(False)
    @cython.wraparound(False)
    cdef int check_record(self, thing) except -1:
        cdef Plan plan = self.last_plan
        cdef Py_ssize_t index
        if plan is None or plan.cls is not type(thing):
            self.last_plan = plan = self.plan_of(thing)
        if plan.further_check is not None:
            plan.further_check(thing)
        elif not plan.names and not isinstance(thing, (list, tuple)):  # whose items may have rules
            self.harmless = plan.cls
        for index in range(len(plan.names)):
            (<Rule>plan.rules[index]).check(getattr(thing, plan.names[index], None))
        return 0

    cdef Plan plan_of(self, thing):
        if len(self.plans) >= KEPT_CLASSES:
            self.plans.clear()
        plan = self.plans.get(type(thing)) or Plan(type(thing), *self.plan_for(thing))
        self.plans[type(thing)] = plan
        return plan


@cython.final
cdef class Plan:
    """How a `Rule` checks each value of one class."""

    def __init__(self, cls, dict rules, further_check):
        self.cls, self.further_check = cls, further_check
        self.names, self.rules = tuple(rules), tuple(rules.values())


cpdef dropped(thing, str what, str owner):
    error = ValueError(
        f"a {type(thing).__name__} would lose {what}, which {owner} does not have; "
        "declare a type that has it"
    )
    error.culprit = id(thing)
    return error
