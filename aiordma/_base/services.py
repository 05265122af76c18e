"""Telling a client at once that it has reached the wrong kind of server.

When `serve` is handed one of aiordma's services directly, the handshake names its kind. A handler
of the program's own names none, since it may start any service at any time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from .log import address_text, printable

F = TypeVar("F", bound=Callable[..., Any])

# As they appear in the handshake.
RPC, POOL, OBJECTS, PIPELINE, BENCH = "rpc", "pool", "objects", "pipeline", "bench"

_NAMES = {
    RPC: "an RPC Service",
    POOL: "an RPC Pool for workers to join",
    OBJECTS: "an ObjectService",
    PIPELINE: "a pipeline Stage",
    BENCH: "`aiordma bench`",
}
_kinds: dict[object, str] = {}


def provides(kind: str) -> Callable[[F], F]:
    """Decorate the method or function that handles a service's connections."""

    def register(method: F) -> F:
        _kinds[method] = kind
        return method

    return register


def kind_of(handler: Callable[..., Any]) -> str:
    """Empty for the program's own handler, which includes a subclass that overrides the method."""
    handler = handler.func if isinstance(handler, partial) else handler
    method = getattr(handler, "__func__", type(handler).__call__)
    return next((kind for known, kind in _kinds.items() if known is method or known is handler), "")


def mismatch(found: str, wanted: str, server: tuple[str, int]) -> str | None:
    """Why a server of the `found` kind will never answer a client of the `wanted` kind."""
    if found in ("", wanted):
        return None
    name = _NAMES.get(found) or f"a {printable(found, 40)!r} service"
    return f"the server at {address_text(server)} runs {name}, not {_NAMES[wanted]}"
