"""Holding a value to the rules that `dropped_fields.py` makes of a message's type.

It is compiled, since it runs for each record in a message.
"""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

_Check = Callable[[Any], None]

_STRUCT_METACLASS = type(Struct)
_KEPT_CLASSES = 1024


class Rule:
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

    def __init__(self) -> None:
        self.item: Rule | None = None
        self.key: Rule | None = None
        self.value: Rule | None = None
        self.positions: tuple[Rule | None, ...] | None = None
        self.fields: dict[str, Rule | None] | None = None
        self.owner: str | None = None
        self.tagged: tuple[str, list[tuple[object, Rule]]] | None = None
        self.plan_for: Callable[[Any], tuple[dict[str, Rule], _Check | None]] | None = None
        self._plans: dict[type, _Plan] = {}
        self._last_plan: _Plan | None = None
        self._harmless: type | None = None  # a class whose values need no check

    def check(self, thing: Any) -> None:
        if type(thing) is self._harmless or _is_scalar(thing):
            return
        if type(thing) is list and self.item is not None:
            self.item._check_each(thing)
        elif isinstance(thing, dict):
            self._check_map(thing)
        # Ruling out a Struct first is only quicker.
        elif type(type(thing)) is not _STRUCT_METACLASS and isinstance(
            thing, (list, tuple, set, frozenset)
        ):
            self._check_collection(thing)
        else:
            self._check_record(thing)

    def _check_collection(self, things: Any) -> None:
        if self.item is not None:
            self.item._check_each(list(things))
            return
        if self.positions is None or not isinstance(things, (list, tuple)):
            return
        if len(things) > len(self.positions):
            raise dropped(things, f"its item {len(self.positions)}", self.owner)
        for index in range(len(things)):
            if (rule := self.positions[index]) is not None:
                rule.check(things[index])
        if type(things) is not list and type(things) is not tuple:
            self._check_record(things)

    def _check_each(self, things: list[Any]) -> None:
        for thing in things:
            if type(thing) is not self._harmless:
                self.check(thing)

    def _check_map(self, thing: Any) -> None:
        rule: Rule | None
        if self.tagged is not None:
            tag_field, rules = self.tagged
            for tag, rule in rules:
                if thing.get(tag_field) == tag:
                    rule._check_map(thing)
                    return
        if self.fields is None and self.key is None and self.value is None:
            return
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

    def _check_record(self, thing: object) -> None:
        if self.plan_for is None:
            return
        plan = self._last_plan
        if plan is None or plan.cls is not type(thing):
            if len(self._plans) >= _KEPT_CLASSES:
                self._plans.clear()
            plan = self._plans.get(type(thing)) or _Plan(type(thing), *self.plan_for(thing))
            self._last_plan = self._plans[type(thing)] = plan
        if plan.further_check is not None:
            plan.further_check(thing)
        elif not plan.names and not isinstance(thing, (list, tuple)):  # whose items may have rules
            self._harmless = plan.cls
        for index in range(len(plan.names)):
            rule = plan.rules[index]
            rule.check(getattr(thing, plan.names[index], None))


class _Plan:
    """How a `Rule` checks each value of one class."""

    def __init__(self, cls: type, rules: dict[str, Rule], further_check: _Check | None) -> None:
        self.cls, self.further_check = cls, further_check
        self.names, self.rules = tuple(rules), tuple(rules.values())


def _is_scalar(thing: object) -> bool:
    return (
        isinstance(thing, int)
        or type(thing) is float
        or type(thing) is str
        or type(thing) is bytes
        or thing is None
    )


def dropped(thing: object, what: str, owner: str | None) -> ValueError:
    error = ValueError(
        f"a {type(thing).__name__} would lose {what}, which {owner} does not have; "
        "declare a type that has it"
    )
    vars(error)["culprit"] = id(thing)
    return error
