"""The result of a call that can be either awaited or entered."""

from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Generic, TypeVar

T = TypeVar("T", bound=AbstractAsyncContextManager[Any, None])


class Opening(Generic[T]):
    """`await` it for the resource, or use `async with` to have it closed as well."""

    def __init__(self, opener: Callable[[], Awaitable[T]]) -> None:
        self._opener = opener

    def __await__(self) -> Generator[Any, None, T]:
        return self._opener().__await__()

    async def __aenter__(self) -> T:
        self._resource = await self._opener()
        return self._resource

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._resource.__aexit__(kind, error, traceback)
