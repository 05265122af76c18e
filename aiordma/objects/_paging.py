"""Listing in order, a page at a time, without holding all the names or any state between pages."""

import heapq
from collections.abc import Iterable

PAGE = 8192
_MOST_PASSES = 16


def first_sorted(names: Iterable[str]) -> tuple[list[str], bool]:
    """The first page of `names`, and whether that is all of them.

    Each page takes one pass over the names. So among very many the page grows, to a sixteenth.
    """
    kept: list[str] = []
    count, bound = 0, None
    for count, name in enumerate(names, 1):
        if bound is None or name < bound:
            kept.append(name)
            if len(kept) > 2 * (size := max(PAGE, count // _MOST_PASSES)):
                kept = heapq.nsmallest(size, kept)
                bound = kept[-1]
    return sorted(kept), len(kept) == count
