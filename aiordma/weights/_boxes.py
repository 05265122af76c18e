"""Rectangular parts of a tensor, and where their bytes lie in one another."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

Shape = tuple[int, ...]
Run = tuple[int, int, int, int]  # offset, length, how many such, and the step between their offsets


class Box(NamedTuple):
    start: Shape
    size: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def volume(self) -> int:
        return math.prod(self.size)

    def overlap(self, other: "Box") -> "Box":
        if self == other:
            return self
        start = tuple(map(max, self.start, other.start))
        ends = zip(self.start, self.size, other.start, other.size, start, strict=True)
        return Box(start, tuple(max(0, min(a + m, b + n) - at) for a, m, b, n, at in ends))

    def slices_in(self, outer: "Box") -> tuple[slice, ...]:
        places = zip(self.start, self.size, outer.start, strict=True)
        return tuple(slice(at - origin, at - origin + size) for at, size, origin in places)

    def split(self, most: int) -> Iterator["Box"]:
        """Parts of at most `most` elements, in C order."""
        if (volume := self.volume) <= most:
            yield self
            return
        axis = next(axis for axis, size in enumerate(self.size) if size > 1)
        step = max(1, most // (volume // self.size[axis]))
        for at in range(0, self.size[axis], step):
            start, size = list(self.start), list(self.size)
            start[axis], size[axis] = start[axis] + at, min(step, size[axis] - at)
            yield from Box(tuple(start), tuple(size)).split(most)

    def runs_in(self, outer: "Box", base: int, itemsize: int) -> Iterator[Run]:
        """Its bytes in C order, if those of `outer` are contiguous from `base`."""
        if self.size == outer.size:
            yield base, self.volume * itemsize, 1, 0
            return
        axes = range(len(self.size))
        strides = [math.prod(outer.size[axis + 1 :]) * itemsize for axis in axes]
        base += sum((self.start[axis] - outer.start[axis]) * strides[axis] for axis in axes)
        cut = max(axis for axis in axes if self.size[axis] != outer.size[axis])
        length = self.size[cut] * strides[cut]
        count, step = (self.size[cut - 1], strides[cut - 1]) if cut else (1, 0)
        for index in itertools.product(*map(range, self.size[: max(0, cut - 1)])):
            offset = sum(at * stride for at, stride in zip(index, strides, strict=False))
            yield base + offset, length, count, step


def are_on_one_grid(boxes: list[Box]) -> bool:
    """Whether, on each axis, any two cover the same indices or none in common."""
    for axis in range(len(boxes[0].size)):
        spans = sorted({(box.start[axis], box.size[axis]) for box in boxes})
        if any(start + size > after for (start, size), (after, _) in itertools.pairwise(spans)):
            return False
    return True
