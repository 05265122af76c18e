"""Staging: moving GPU memory through host buffers, for when the link cannot reach the GPU.

It goes a chunk at a time through two buffers, so that one is copied while the link uses the other.
"""

from collections.abc import Iterable, Iterator
from typing import Self

from .gpu import Bounce, OnGpu, Range

CHUNK = 2 << 20  # two of them, and the rings, fit the usual 8 MiB of locked memory
MAX_RANGES = 256  # in a chunk: each is a call into CUDA


class Staging:
    """The two host buffers of one transfer, of `chunk` bytes each.

    Leaving its `with` waits for its copies, so that the GPU memory is the caller's again.
    """

    def __init__(self, gpu: OnGpu, chunk: int) -> None:
        self.chunk = min(chunk, len(gpu))
        self._gpu = gpu
        self._bounces: list[Bounce] = []

    def next_bounce(self) -> Bounce:
        """The one that was not used last, once its copy has ended."""
        if len(self._bounces) < 2:
            self._bounces.append(Bounce(self._gpu, self.chunk))
        else:
            self._bounces.reverse()
            self._bounces[-1].wait()
        return self._bounces[-1]

    def download(self, chunks: Iterable[list[Range]]) -> Iterator[Bounce]:
        """Copy each chunk from the GPU, and yield its buffer, valid until the next is asked for."""
        ready = None
        for ranges in chunks:
            coming = self.next_bounce()
            coming.start(ranges, to_gpu=False)
            if ready is not None:
                ready.wait()
                yield ready
            ready = coming
        if ready is not None:
            ready.wait()
            yield ready

    def wait(self) -> None:
        for bounce in self._bounces:
            bounce.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()


class IncomingWrites:
    """Collects the frames of a peer's write to GPU memory, and copies them there in chunks.

    The grant calls `place` for each frame's destination, which must be filled before the next call.
    """

    def __init__(self, gpu: OnGpu, largest_frame: int) -> None:
        self._staging = Staging(gpu, max(CHUNK, largest_frame))
        self._bounce = self._staging.next_bounce()
        self._ranges: list[Range] = []
        self._filled = 0

    def due(self, length: int | None) -> list[Range]:
        """The ranges that placing `length` more bytes would copy. With None, all of them."""
        is_full = length is None or self._filled + length > self._staging.chunk
        return self._ranges if is_full or len(self._ranges) == MAX_RANGES else []

    def place(self, offset: int, length: int) -> memoryview:
        if self.due(length):
            self._bounce.start(self._ranges, to_gpu=True)
            self._bounce, self._ranges, self._filled = self._staging.next_bounce(), [], 0
        self._ranges.append((offset, length))
        self._filled += length
        return self._bounce.view[self._filled - length : self._filled]

    def finish(self, *, whole: bool) -> None:
        """Unless `whole`, the last frame may be half way in, and what is collected is dropped."""
        if whole:
            self._bounce.start(self._ranges, to_gpu=True)
        self._staging.wait()
