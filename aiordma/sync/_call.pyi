import asyncio
import selectors
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, Generic, NoReturn, Self, TypeVar, overload

from .._connection.addons import QueueParts

T = TypeVar("T")
U = TypeVar("U")

CANCEL: int
ALL_OR_NOTHING: int
CLOSE: int
FINISH: int

def keep_for_good(thing: object) -> None: ...

class Gate:
    loop: asyncio.AbstractEventLoop
    inherited: bool
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        selector: selectors.BaseSelector,
        wakeup_fd: int,
        main_thread: int | None,
    ) -> None: ...
    def sleep(self, timeout: float | None) -> list[tuple[selectors.SelectorKey, int]]: ...
    def holds_the_loop(self) -> bool: ...

class Submission:
    def __init__(self, future: object, timeout: float | None) -> None: ...

class Call(Generic[T]):
    @overload
    def __init__(
        self,
        gate: Gate,
        function: Callable[..., Awaitable[U]],
        timeout: float | None = None,
        mode: int = ...,
        *,
        then: Callable[[U], T],
        uses_memory: bool = False,
    ) -> None: ...
    @overload
    def __init__(
        self,
        gate: Gate,
        function: Callable[..., Awaitable[T]],
        timeout: float | None = None,
        mode: int = ...,
        *,
        leftovers: list[Any] | None = None,
        uses_memory: bool = False,
        passes_timeout: bool = False,
    ) -> None: ...
    @overload
    def __init__(
        self,
        gate: Gate,
        function: Callable[[], T],
        *,
        mode: int = ...,
        leftovers: list[Any] | None = None,
        uses_memory: bool = False,
    ) -> None: ...
    @property
    def result(self) -> T: ...
    def cancel(self) -> bool: ...
    def succeed(self, outcome: object) -> None: ...
    def end(self, value: object, error: BaseException | None) -> None: ...

class Resource:
    _gate: Gate
    _inner: Any
    _exit_mode: ClassVar[int]
    def __enter__(self) -> Self: ...
    def __exit__(self, kind: type[BaseException] | None, error: object, _: object, /) -> None: ...
    def __reduce__(self) -> NoReturn: ...

class QueueEnds:
    leftovers: list[Any]
    waiting_sends: int
    def __init__(self, gate: Gate, parts: QueueParts) -> None: ...

class Send(Call[None]):
    def __init__(
        self,
        ends: QueueEnds,
        item: object,
        timeout: float | None,
        send_later: Callable[[Any, bool], Awaitable[None]],
    ) -> None: ...

class Receive(Call[T]):
    def __init__(self, ends: QueueEnds, timeout: float | None, may_wait: bool = True) -> None: ...
