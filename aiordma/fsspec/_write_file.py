"""A file that is open for writing, as a blocking `io` object. What is stored depends on its end:

- It is closed: it is stored.
- Its `with`, or that of anything around it, ends by an exception: nothing is.
- It is dropped unclosed, or is open when the program ends: the writer may have finished or failed,
  so it is stored only if that replaces nothing.
"""

import atexit
import dis
import gc
import io
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from types import FrameType
from typing import Any

from .._base.log import log, printable
from ..sync._future import submit
from ..sync._thread import loop_thread
from ._open import Writing, flat
from ._servers import blocking

_CALLS_EXIT_FOR_AN_EXCEPTION = dis.opmap["WITH_EXCEPT_START"]


class _Sink(io.RawIOBase):
    """Takes the bytes as they are stored. On the loop thread, which cannot wait, it keeps them."""

    mode = "wb"

    def __init__(self, writing: Writing) -> None:
        self.name = writing.path
        self.writing = writing
        self.postponed: bytearray | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.writing.tell() + len(self.postponed or b"")

    def write(self, data: Any) -> int:
        view = data if type(data) is bytes else flat(data)
        if self.postponed is not None:
            self.postponed += view
        elif not self.writing.collect(view):
            blocking(self.writing.write, view)
        return len(view)


class _Upload:
    """What a `WriteFile` leaves to be done when it is gone. `_unfinished` keeps it until then."""

    def __init__(self, file: "WriteFile", writing: Writing, compress: Any) -> None:
        self.file = weakref.ref(file)
        self.writing = writing
        self.thread = threading.current_thread()
        self.sink = _Sink(writing)
        self.output = self.sink if compress is None else compress(self.sink, mode="w")

    @property
    def is_ours(self) -> bool:
        return self.writing.process == os.getpid()

    def commit(self) -> None:
        try:
            self.output.close()
            blocking(self.writing.close)
        except BaseException:
            self.discard()
            raise
        _unfinished.discard(self)

    def discard(self) -> None:
        _unfinished.discard(self)
        self.sink.postponed = bytearray()
        with suppress(OSError, ValueError):
            self.output.close()
        blocking(self.writing.discard)

    def store_if_new(self) -> None:
        """For finalizers, which run on any thread and must not raise."""
        if self not in _unfinished or not self.is_ours:
            return
        _unfinished.discard(self)
        self.sink.postponed = rest = bytearray() + (self.sink.postponed or b"")
        self.output.close()
        _storing.add(future := submit(self._store_if_new, rest))
        future.add_done_callback(_storing.discard)
        if not loop_thread().holds_the_loop():
            wait([future])

    async def _store_if_new(self, rest: bytearray) -> None:
        path = printable(self.writing.path)
        try:
            await self.writing.write(rest)
            await self.writing.close_if_new()
        except FileExistsError:
            log("error", "a file was not closed, so it does not replace the old one", path=path)
        except Exception as error:
            log("error", "a file was not closed, and cannot be stored", path=path, why=str(error))


_unfinished: set[_Upload] = set()
_storing: set[Future[None]] = set()


class _WhenFreed:
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def __del__(self) -> None:
        self._call()


class WriteFile(io.BufferedIOBase):
    """An object that shows once it is closed."""

    mode = "wb"

    def __init__(self, writing: Writing, *, autocommit: bool, compress: Any = None) -> None:
        self.path = self.name = writing.path
        self.autocommit = autocommit  # or else a transaction calls `commit`
        self._position = 0
        self._is_dropped = False
        self._opened_within = _failing_with()
        self._upload = _Upload(self, writing, compress)
        _unfinished.add(self._upload)

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        upload = self._upload
        if self.closed or upload.writing.process != os.getpid():
            raise ValueError("the file is closed, or belongs to the parent process")
        upload.output.write(view := data if type(data) is bytes else flat(data))
        self._position += (count := len(view))
        return count

    def commit(self) -> None:
        self._upload.commit()

    def discard(self) -> None:
        self.autocommit = False
        self._upload.discard()

    def close(self) -> None:
        try:
            if self.closed or not self._upload.is_ours:
                return
            if self._is_dropped:
                if self.autocommit:
                    self._upload.store_if_new()
            elif _failing_with() not in (None, self._opened_within):
                self.discard()
            elif self.autocommit:
                self.commit()
        finally:
            self._opened_within = None
            super().close()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and self._upload.is_ours:
            self.discard()
        self.close()

    def _dealloc_warn(self, wrapper: object) -> None:
        """`io`'s text and buffered files call this before they close it for being dropped."""
        self._is_dropped = True

    def __del__(self) -> None:
        # In a reference cycle, a wrapper's finalizer may run after this one, with more to write.
        self._is_dropped = True
        if (upload := vars(self).get("_upload")) is not None and self.autocommit:
            self._last_word = _WhenFreed(upload.store_if_new)


def is_leaving_by_exception(frame: FrameType) -> bool:
    return frame.f_code.co_code[frame.f_lasti] == _CALLS_EXIT_FOR_AN_EXCEPTION


def _failing_with() -> FrameType | None:
    """The frame that is leaving a `with` by an exception, if this was called on its behalf.

    fsspec's `OpenFile`, text files and most other wrappers just call `close` from their `__exit__`.
    That an exception is being handled is not enough: an `except` block may save a checkpoint.
    """
    frame = None if sys.exception() is None else sys._getframe(1)
    while frame is not None and not is_leaving_by_exception(frame):
        if frame.f_code.co_name == "__aexit__":  # which is awaited by an ordinary instruction
            break
        frame = frame.f_back
    return frame


def _finish_at_exit() -> None:
    """Finalizers come too late for files that are still open: the loop thread has stopped."""
    here = threading.current_thread()
    # A thread that still runs has not finished its file.
    uploads = [u for u in list(_unfinished) if u.thread is here or not u.thread.is_alive()]
    files = [f for u in uploads if u.is_ours and (f := u.file()) is not None and f.autocommit]
    for file in files:
        file._is_dropped = True
        log("warning", "a file is still open as the program ends", path=printable(file.path))
    for each in reversed(_with_wrappers(files)):
        with suppress(Exception):
            each.close()
    wait(list(_storing))


def _with_wrappers(files: list[Any]) -> list[io.IOBase]:
    """`files`, and then the `io` objects around them, which may hold their last bytes."""
    found = {id(file): file for file in files}
    while files:
        # A gzip file has a buffer that refers back to it, and that it must close itself.
        parts = _io_beside(gc.get_referents, files)
        parts |= _io_beside(gc.get_referents, list(parts.values()))
        holders = _io_beside(gc.get_referrers, files)
        files = [holders[each] for each in holders.keys() - found.keys() - parts.keys()]
        found |= {id(file): file for file in files}
    return list(found.values())


def _io_beside(neighbours: Callable[..., list[Any]], files: list[Any]) -> dict[int, Any]:
    """The `io` objects one step away, by id. An instance's dict does not count as a step."""
    near = neighbours(*files)
    near += neighbours(*[each for each in near if type(each) is dict])
    return {id(each): each for each in near if issubclass(type(each), io.IOBase)}


# atexit frees its arguments after the last handler, so the program's handlers can still write.
atexit.register(id, _WhenFreed(_finish_at_exit))
os.register_at_fork(after_in_child=_storing.clear)
