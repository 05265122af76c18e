"""Twins of what works only inside `async with`."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Generic, Self, TypeVar

from ._call import ALL_OR_NOTHING, Call, Resource
from ._gate import Gate
from ._thread import loop_thread
from ._twin import on_loop

T = TypeVar("T")


class Entered(Resource):
    """One that is made outside the loop, such as a pool."""

    def __enter__(self) -> Self:
        if self._gate.inherited:  # it may have been made before a fork, for the child to enter
            self._gate = loop_thread()
        enter = self._inner.__aenter__
        return on_loop(self._gate, enter, None, ALL_OR_NOTHING, then=lambda _: self).result


class Iteration(Generic[T]):
    """An async iterator's items, for `for`. A timeout or Ctrl-C loses none."""

    def __init__(self, gate: Gate, take: Callable[[], Awaitable[T]], timeout: float | None) -> None:
        self._next = partial(Call, gate, take, timeout, leftovers=[], uses_memory=True)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return self._next().result  # type: ignore[no-any-return]
        except StopAsyncIteration:
            raise StopIteration from None


class Items(Resource, Generic[T]):
    """An async iterator's items, for `with` and then `for`."""

    def __init__(self, gate: Gate, open: Callable[[], Any], timeout: float | None = None) -> None:
        self._gate, self._open, self._timeout = gate, open, timeout
        self._items: Any = None

    def __enter__(self) -> Self:
        return on_loop(
            self._gate, self._enter, self._timeout, ALL_OR_NOTHING, uses_memory=True
        ).result

    async def _enter(self) -> Self:
        if self._inner is not None:
            raise RuntimeError("it can be entered only once")
        self._inner = self._open()
        del self._open  # which holds the request
        self._items = await self._inner.__aenter__()
        self._iteration: Iteration[T] = Iteration(self._gate, self._items.__anext__, self._timeout)
        return self

    def _entered(self) -> Any:
        if self._items is None:
            raise RuntimeError("it works only inside `with`")
        return self._items

    def __iter__(self) -> Iteration[T]:
        self._entered()
        return self._iteration

    def __next__(self) -> T:
        return self.__iter__().__next__()
