"""A file that is open for reading, as a blocking `io` object."""

import io
import os
from collections import deque
from typing import Any

from ._open import Reading, flat
from ._servers import blocking

_PAGE = 4096
_REPAID_FOR_A_PAGE = _PAGE + _PAGE // 16
_READ_AHEAD = 128 << 10
_KEPT_RANGES = 8


class _Range:
    """Bytes that were fetched, with a bit for each page of them that has been read."""

    def __init__(self, start: int, data: bytes) -> None:
        self.start, self.end = start, start + len(data)
        self.data = memoryview(data)
        self.pages_read = 0


class _ReadingAhead(io.RawIOBase):
    """Fetches each byte about once, also for a reader that jumps about, as those of zip files do.

    The last few ranges are kept, since such a reader comes back. Reading ahead spends an allowance,
    which reading those bytes pays back with a little interest. So it dies down where it is wasted.
    """

    mode = "rb"

    def __init__(self, reading: Reading, most_ahead: int) -> None:
        self.name = reading.path
        self._reading = reading
        self._allowance = self._most_ahead = most_ahead
        self._ranges: deque[_Range] = deque()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._reading.seek(offset, whence)

    def readinto(self, into: Any) -> int:
        position, end = self._reading.position, self._reading.size
        view = into if type(into) is memoryview else flat(into)
        for kept in self._ranges:
            if kept.start <= position < kept.end:
                return self._read_from(kept, position, view)
            if position < kept.start < end:
                end = kept.start
        if position >= end or not view:
            return 0
        if len(view) >= self._most_ahead:
            return blocking(self._reading.readinto, view[: end - position])
        allowance = min(max(self._allowance, 0), self._most_ahead)
        length = min(len(view) + allowance // _PAGE * _PAGE, end - position)
        self._keep(fetched := _Range(position, blocking(self._reading.read, length)))
        self._allowance = allowance - length
        return self._read_from(fetched, position, view)

    def _read_from(self, kept: _Range, position: int, into: memoryview) -> int:
        offset, count = position - kept.start, min(len(into), kept.end - position)
        into[:count] = kept.data[offset : offset + count]
        self._reading.position = position + count
        pages = (2 << (offset + count - 1) // _PAGE) - (1 << offset // _PAGE)
        self._allowance += (pages & ~kept.pages_read).bit_count() * _REPAID_FOR_A_PAGE
        kept.pages_read |= pages
        return count

    def _keep(self, fetched: _Range) -> None:
        # A large block size says that the reader goes in order, and memory matters more.
        if len(self._ranges) == (_KEPT_RANGES if self._most_ahead <= _READ_AHEAD else 1):
            self._ranges.pop()
        self._ranges.appendleft(fetched)

    def readall(self) -> bytes:
        return blocking(self._reading.read)

    def close(self) -> None:
        self._ranges.clear()
        super().close()


class ReadFile(io.BufferedReader):
    """One version of an object. A long `readinto` goes straight into the caller's memory."""

    def __init__(self, fs: Any, details: dict[str, Any], block_size: int | None = None) -> None:
        self.fs, self.details, self.blocksize = fs, details, block_size or _READ_AHEAD
        self.path, self.size = details["name"], details["size"]
        reading = Reading(fs.servers, fs.paths.place(self.path), details)
        super().__init__(_ReadingAhead(reading, self.blocksize), _PAGE)

    def info(self) -> dict[str, Any]:
        return self.details

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return reopen, (self.fs, self.details, self.blocksize, self.tell())


def reopen(fs: Any, details: dict[str, Any], block_size: int, position: int) -> ReadFile:
    (file := ReadFile(fs, details, block_size)).seek(position)
    return file
