"""The result of a call that can be either awaited or entered."""

from collections.abc import Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, TypeVar

from . import repeated_if_interrupted

T = TypeVar("T", bound=AbstractAsyncContextManager[Any, None])


class Opening(Coroutine[Any, Any, T]):
    """`await` it for the resource, or use `async with` to have it closed as well."""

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

    @repeated_if_interrupted
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._resource.__aexit__(kind, error, traceback)
