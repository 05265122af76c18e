"""Saying where in a message the value lies that could not be encoded, as in `$.layers[2]`."""

import itertools
from typing import Any

from .log import printable
from .survey import index_in, trail_to
from .traits import fields_of


def explain_refusal(error: Exception, item: Any) -> str:
    """The error's text, with the place in `item` of the value whose id is its `culprit`."""
    culprit = getattr(error, "culprit", None)
    try:
        trail = trail_to(culprit, item) if culprit else []
    except RecursionError:
        return str(error)
    path = "".join(itertools.starmap(_step, itertools.pairwise(trail)))
    return f"{error} - at `${printable(path)}`" if path else str(error)


def _step(parent: Any, child: Any) -> str:
    if isinstance(parent, list | tuple):
        return f"[{index_in(parent, child)}]"
    if isinstance(parent, dict):
        return next((f"[{key!r}]" for key, value in parent.items() if value is child), "")
    return next((f".{name}" for name, value in fields_of(parent).items() if value is child), "")
