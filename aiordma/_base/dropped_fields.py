"""Finding the fields of a value that its declared type has no room for, as a subclass's own.

msgspec sends them, and the receiver skips them without a word. It must go on skipping, so that one
side can add a field before the other. So the sender holds each value to the type that it declared
itself, by the rules that are made here.
"""

from functools import cached_property, partial
from typing import Any, NamedTuple, get_origin

import msgspec
from msgspec import inspect

from .post_init import assigned_in_making
from .rules import Rule, dropped
from .traits import field_names
from .types import RECORDS, attributes_of, choices_of, once_for_each_type, walk

_Plan = tuple[dict[str, Rule], Any]


class _Record(NamedTuple):
    cls: Any
    rules: dict[str, Rule | None]  # by each field's name in a message
    is_list: bool


@once_for_each_type
def rule_for(kind: Any) -> Rule | None:
    """None if the type has no fields that a value could outnumber."""
    return _rule(inspect.type_info(kind), {})


def _rule(node: Any, made: dict[int, Rule]) -> Rule | None:
    if id(node) in made:  # the type may contain itself
        return made[id(node)]
    if not any(isinstance(each, RECORDS) for each in walk(node)):
        return None
    rule = made[id(node)] = Rule()
    records = []
    for choice in choices_of(node):
        if isinstance(choice, inspect.CollectionType):
            rule.item = _rule(choice.item_type, made)
        elif isinstance(choice, inspect.TupleType):
            rule.positions = tuple(_rule(each, made) for each in choice.item_types)
            rule.owner = "the tuple"
        elif isinstance(choice, inspect.DictType):
            rule.key, rule.value = _rule(choice.key_type, made), _rule(choice.value_type, made)
        elif isinstance(choice, RECORDS):
            rules = {field.encode_name: _rule(field.type, made) for field in choice.fields}
            is_list = getattr(choice, "array_like", isinstance(choice, inspect.NamedTupleType))
            records.append(_Record(get_origin(choice.cls) or choice.cls, rules, is_list))
    for record in records:
        if _tag_of(record.cls) is None:  # a union has at most one such list and one such map
            rule.owner = record.cls.__name__
            if record.is_list:
                rule.positions = tuple(record.rules.values())
            else:
                rule.fields = record.rules
    if tagged := [each for each in records if _tag_of(each.cls) is not None and not each.is_list]:
        key = tagged[0].cls.__struct_config__.tag_field  # which a union's Structs share
        rule.tagged = key, [(_tag_of(each.cls), _rule_for_map(each, key)) for each in tagged]
    if records:
        rule.plan_for = partial(_plan, records)
    return rule


def _rule_for_map(record: _Record, tag_key: str) -> Rule:
    rule = Rule()
    rule.owner, rule.fields = record.cls.__name__, record.rules | {tag_key: None}
    return rule


def _tag_of(cls: type) -> object:
    return cls.__struct_config__.tag if issubclass(cls, msgspec.Struct) else None


def _plan(records: list[_Record], value: Any) -> _Plan:
    """How to check each value of this one's class."""
    cls = type(value)
    names = field_names(cls) or ()
    is_list = isinstance(value, tuple) or (
        isinstance(value, msgspec.Struct) and value.__struct_config__.array_like
    )
    read_as = (each for each in records if each.is_list == is_list)
    if (
        record := next((r for r in read_as if _tag_of(r.cls) in (None, _tag_of(cls))), None)
    ) is None:
        return {}, None  # the receiver refuses it
    keys = [*record.rules][: len(names)] if is_list else _keys_of(cls, names)
    for index, name in enumerate(names):
        if index >= len(keys) or keys[index] not in record.rules:
            raise dropped(value, f"its field {name!r}", record.cls.__name__)
    rules = [record.rules[key] for key in keys]
    nested = {name: rule for name, rule in zip(names, rules, strict=True) if rule}
    if cls is record.cls or record.cls not in cls.__mro__:
        return nested, None
    if isinstance(value, msgspec.Struct):
        _require_same_defaults(value, record.cls)
    has_room = hasattr(value, "__dict__") or cls.__basicsize__ > record.cls.__basicsize__
    if has_room and (made_again := assigned_in_making(record.cls)) is not None:
        return nested, partial(_require_only_fields, {*names, *made_again}, record.cls)
    return nested, None


def _keys_of(cls: type, names: tuple[str, ...]) -> list[str]:
    return list(getattr(cls, "__struct_encode_fields__", names))


def _require_same_defaults(value: msgspec.Struct, declared: Any) -> None:
    """A field that is left out gets the declared class's default."""
    if value.__struct_config__.omit_defaults:
        theirs = {f.name: (f.default, f.default_factory) for f in msgspec.structs.fields(declared)}
        for field in msgspec.structs.fields(value):
            default, factory = theirs[field.name]
            if default is not field.default or factory is not field.default_factory:
                raise dropped(value, f"its default for {field.name!r}", declared.__name__)


def _require_only_fields(names: set[str], declared: type, value: Any) -> None:
    """A subclass can add state without declaring it."""
    for name in attributes_of(value):
        is_derived = isinstance(getattr(type(value), name, None), cached_property)
        if not (name in names or name.startswith("__") or is_derived):
            raise dropped(value, f"its attribute {name!r}", declared.__name__)
