"""Saying where in a message the value lies that could not be encoded, as in `$.layers[2]`."""

from typing import Any


class Attachments(list[Any]):
    """Values taken out of `message` to travel beside it. An error names their place in it."""

    __slots__ = ("message",)
    message: Any


def explain_refusal(error: Exception, item: Any) -> str:
    """The error's text, with the place in `item` of the value whose id is its `culprit`."""
    culprit = getattr(error, "culprit", None)
    pending, seen = [("$", item)] if culprit else [], set()
    while pending:
        path, value = pending.pop()
        if id(value) == culprit:
            return str(error) if path == "$" else f"{error} - at `{path}`"
        if isinstance(value, Attachments):
            pending.append(("$", value.message))
        elif id(value) not in seen:
            seen.add(id(value))
            pending += reversed([(path + step, child) for step, child in _children(value)])
    return str(error)


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", child) for key, child in value.items()]
    if isinstance(value, list | tuple):
        return [(f"[{index}]", child) for index, child in enumerate(value)]
    kind = type(value)
    names = getattr(kind, "__struct_fields__", None) or getattr(kind, "__dataclass_fields__", None)
    names = names or [field.name for field in getattr(kind, "__attrs_attrs__", ())]
    return [(f".{name}", getattr(value, name, None)) for name in names]
