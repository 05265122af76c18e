"""Work on many parts, written once for callers that can let other tasks run and those that cannot.

Such work is a generator, which yields after every `PARTS_PER_STEP` parts and returns its result.
"""

from collections.abc import Awaitable, Callable, Generator
from contextlib import closing
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]

PARTS_PER_STEP = 256  # about a millisecond
PARTS_PER_LIGHT_STEP = 16 * PARTS_PER_STEP  # for work that stays in compiled code


def at_once(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


async def paced(steps: Steps[T], pause: Callable[[], Awaitable[object]]) -> T:
    with closing(steps):
        while True:
            try:
                next(steps)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            await pause()
