# Part of survey.pyx: holding a value to the rules that dropped_fields.py makes of a message's type.


@cython.final
cdef class Rule:
    """Refuses a value with more than the type has room for at one place. Only `Survey` calls it.

    An attribute is None where there is nothing to check.

    Attributes:
        item, key, value: The rules for the members of a list or set, and of a dict.
        positions, fields: The rule for each field, if a list or a dict here is read as a record.
        owner: That record's name.
        plan_for: Takes a value of any other class than those, and raises if that class has too many
            fields. Returns each attribute to check with its rule, and perhaps a further check.
    """

    def __init__(self):
        self.plans = {}

    cdef int check(self, thing) except -1:
        cdef Rule rule
        if type(thing) is self.harmless or plain_size(<PyObject *>thing):
            return 0
        if isinstance(thing, dict):
            return self.check_map(thing)
        if self.item is not None and isinstance(thing, (list, tuple, set, frozenset)):
            for each in <list>(thing if type(thing) is list else list(thing)):
                if type(each) is not self.item.harmless:
                    self.item.check(each)
            return 0
        if self.positions is not None and isinstance(thing, (list, tuple)):
            if len(thing) > len(self.positions):
                raise dropped(thing, f"its item {len(self.positions)}", self.owner)
            for index in range(len(thing)):
                if (rule := self.positions[index]) is not None:
                    rule.check(thing[index])
        if self.plan_for is not None and type(thing) is not list and type(thing) is not tuple:
            self.check_record(thing)
        return 0

    cdef int check_map(self, thing) except -1:
        cdef Rule rule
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

    cdef int check_record(self, thing) except -1:
        cdef Rule rule
        if type(thing) is not self.last_class:
            if len(self.plans) >= KEPT_CLASSES:
                self.plans.clear()
            plan = self.plans[type(thing)] = self.plans.get(type(thing)) or self.plan_for(thing)
            self.last_class, self.last_plan = type(thing), plan
        attributes, further_check = self.last_plan
        if further_check is not None:
            further_check(thing)
        elif not attributes:
            self.harmless = type(thing)
        for name, rule in <tuple>attributes:
            rule.check(getattr(thing, name, None))
        return 0


cpdef dropped(thing, str what, str owner):
    error = ValueError(
        f"a {type(thing).__name__} would lose {what}, which {owner} does not have; "
        "declare a type that has it"
    )
    error.culprit = id(thing)
    return error
