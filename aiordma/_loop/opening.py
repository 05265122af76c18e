"""The result of a call that can be either awaited or entered."""

from collections.abc import Coroutine, Generator
from types import TracebackType
from typing import Any, Protocol, TypeVar

from .._base.catching import sure_exit


class _Resource(Protocol):
    async def __aexit__(self, kind: type[BaseException] | None, /, *_: object) -> None: ...
    def _exit_at_once(self) -> None:
        """End as after an exception, without waiting."""


T = TypeVar("T", bound=_Resource)


class Opening(Coroutine[Any, Any, T]):
    """`await` it for the resource, or use `async with` to have that closed as well.

    One that is never awaited gives a `RuntimeWarning`.
    """

    def __init__(self, name: str, coroutine: Coroutine[Any, Any, T]) -> None:
        # For Python's warning, if it is never awaited.
        coroutine.__qualname__ = name  # type: ignore[attr-defined]
        self._coroutine = coroutine

    # A full coroutine, so that `create_task` takes it.

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, T]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> T:
        self._resource = await self._coroutine
        return self._resource

    def _exit_at_once(self) -> None:
        self._resource._exit_at_once()

    @sure_exit
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._resource.__aexit__(kind, error, traceback)
