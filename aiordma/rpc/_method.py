"""`Method` and `Stream`, and what a handler can learn about its call."""

from contextvars import ContextVar
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

import msgspec

import aiordma

from .._base.hooks import DecHook, EncHook, Hooks
from ._payload import PayloadType

Request = TypeVar("Request")
Reply = TypeVar("Reply")

_MAX_NAME = 256


class _Options(TypedDict, total=False):
    idempotent: bool
    enc_hook: EncHook | None
    dec_hook: DecHook | None


class Signature:
    """What a `Method` and a `Stream` have in common."""

    _is_step = False  # of work that an earlier call began, so a draining service still serves it

    def __init__(
        self,
        name: str,
        request: Any,
        reply: Any,
        what_is_sent_back: str,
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
        self._reply = PayloadType(reply, f"{what_is_sent_back} of {name!r}", hooks)

    def __repr__(self) -> str:
        return f"<aiordma.rpc.{type(self).__name__} {self.name!r}>"


class Method(Signature, Generic[Request, Reply]):
    """A call's name and types, which caller and worker share.

    mypy checks calls and handlers against the types. A method can be pickled if its types and hooks
    can.

    Args:
        request: Any type that a queue can carry, or `None`. So is `reply`.
        **options: `idempotent=True` says that running it twice does no harm, so a `Pool` may retry
            a call that may have run. `enc_hook` and `dec_hook` serve both the request and the
            reply: see docs/how-to/send-your-own-types.md.
    """

    @overload
    def __init__(
        self, name: str, request: type[Request], reply: type[Reply], **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(
        self: "Method[Request, None]",
        name: str,
        request: type[Request],
        reply: None,
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(
        self: "Method[None, Reply]",
        name: str,
        request: None,
        reply: type[Reply],
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(
        self, name: str, request: Any, reply: Any, **options: Unpack[_Options]
    ) -> None: ...
    def __init__(self, name: str, request: Any, reply: Any, **options: Unpack[_Options]) -> None:
        super().__init__(name, request, reply, "the reply", **options)


class Stream(Signature, Generic[Request, Reply]):
    """As `Method`, for a call that is answered with many items, which its handler yields."""

    @overload
    def __init__(
        self, name: str, request: type[Request], item: type[Reply], **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(
        self: "Stream[None, Reply]",
        name: str,
        request: None,
        item: type[Reply],
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(self, name: str, request: Any, item: Any, **options: Unpack[_Options]) -> None: ...
    def __init__(self, name: str, request: Any, item: Any, **options: Unpack[_Options]) -> None:
        super().__init__(name, request, item, "an item", **options)


def check_method(method: object, kind: type[Signature]) -> None:
    if not isinstance(method, kind):
        call = "stream" if isinstance(method, Stream) else "call"
        hint = f"; pass it to `{call}`" if isinstance(method, Signature) else ""
        wanted = "Method or Stream" if kind is Signature else kind.__name__
        raise TypeError(f"expected an aiordma.rpc.{wanted}, not {type(method).__name__}{hint}")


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
