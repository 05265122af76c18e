"""Turning a program's page pairs into a transfer's spans, without holding up the loop."""

import itertools
import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

from .._loop import unprotected
from .._memory.spans import Spans
from .._session.session import Session

_PAGES_PER_SLICE = 8192

Pages = Iterable[Sequence[int]]


def checked_page_size(page_size: int) -> int:
    if not 0 < (size := operator.index(page_size)) < 1 << 62:
        raise ValueError(f"page_size must be a positive number of bytes, not {page_size}")
    return size


async def add_pages(session: Session, spans: Spans, pages: Any, *geometry: int) -> None:
    """`geometry` is the rest of the arguments of `Spans.add_pages`."""
    if _is_table_of_integers(pages):
        for some in _slices(pages):
            if spans.add_page_array(some, *geometry) == _PAGES_PER_SLICE:
                await let_others_run(session)
    else:
        pairs = _pairs_of(pages)
        while _add_some(spans, pairs, geometry) == _PAGES_PER_SLICE:
            await let_others_run(session)


async def let_others_run(session: Session) -> None:
    await session.driver.pause()
    session.check()


def _is_table_of_integers(pages: Any) -> bool:
    return (
        type(pages) is getattr(sys.modules.get("numpy"), "ndarray", None)
        and pages.shape[1:] == (2,)
        and pages.dtype in ("=i4", "=i8")
    )


def _slices(array: Any) -> Iterator[Any]:
    return (array[n : n + _PAGES_PER_SLICE] for n in range(0, len(array), _PAGES_PER_SLICE))


def _pairs_of(pages: Any) -> Iterator[Sequence[int]]:
    if not hasattr(pages, "tolist"):
        return iter(cast(Pages, pages))
    return itertools.chain.from_iterable(some.tolist() for some in _slices(pages))


@unprotected
def _add_some(spans: Spans, pairs: Iterator[Sequence[int]], geometry: tuple[int, ...]) -> int:
    return spans.add_pages(itertools.islice(pairs, _PAGES_PER_SLICE), *geometry)
