"""`Method`, and what a handler can learn about its call."""

from contextvars import ContextVar
from typing import Any, Generic, TypeVar, overload

import msgspec

import aiordma

from .._base.hooks import DecHook, EncHook, Hooks
from ._payload import PayloadType

Request = TypeVar("Request")
Reply = TypeVar("Reply")

_MAX_NAME = 256


class Method(Generic[Request, Reply]):
    """A call's name and types, which caller and worker share.

    Args:
        request: Any type that a queue can carry, or `None`. So is `reply`.
        idempotent: Running it twice does no harm, so a `Pool` may retry a call that may have run.
        enc_hook: For types of your own in either, as in `Connection.queue`. So is `dec_hook`.
    """

    @overload
    def __init__(
        self,
        name: str,
        request: type[Request],
        reply: type[Reply],
        *,
        idempotent: bool = False,
        enc_hook: EncHook | None = None,
        dec_hook: DecHook | None = None,
    ) -> None: ...
    @overload
    def __init__(
        self: "Method[Request, None]",
        name: str,
        request: type[Request],
        reply: None,
        *,
        idempotent: bool = False,
        enc_hook: EncHook | None = None,
        dec_hook: DecHook | None = None,
    ) -> None: ...
    @overload
    def __init__(
        self: "Method[None, Reply]",
        name: str,
        request: None,
        reply: type[Reply],
        *,
        idempotent: bool = False,
        enc_hook: EncHook | None = None,
        dec_hook: DecHook | None = None,
    ) -> None: ...
    @overload
    def __init__(
        self,
        name: str,
        request: Any,
        reply: Any,
        *,
        idempotent: bool = False,
        enc_hook: EncHook | None = None,
        dec_hook: DecHook | None = None,
    ) -> None: ...
    def __init__(
        self,
        name: str,
        request: Any,
        reply: Any,
        *,
        idempotent: bool = False,
        enc_hook: EncHook | None = None,
        dec_hook: DecHook | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a method's name is a string, not {type(name).__name__}")
        if not 0 < len(name) <= _MAX_NAME or not name.isprintable():
            raise ValueError(f"a method's name has 1 to {_MAX_NAME} printable characters")
        self.name = name
        self.idempotent = idempotent
        hooks = Hooks(enc_hook, dec_hook)
        self._request = PayloadType(request, f"the request of {name!r}", hooks)
        self._reply = PayloadType(reply, f"the reply of {name!r}", hooks)

    def __repr__(self) -> str:
        return f"<aiordma.rpc.Method {self.name!r}>"


class Context(msgspec.Struct, frozen=True):
    """A running call.

    Attributes:
        connection: The caller's. A handler may read, write or open queues on it.
        deadline: When the call will be cancelled, by `anyio.current_time`, or None.
    """

    connection: aiordma.Connection
    deadline: float | None


current: ContextVar[Context] = ContextVar("aiordma.rpc.context")


def context() -> Context:
    """The call that is being handled. It works in threads too."""
    try:
        return current.get()
    except LookupError:
        raise RuntimeError("context() works only inside an RPC handler") from None
