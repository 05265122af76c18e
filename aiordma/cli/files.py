"""Local files and pipes, for commands that must stay interruptible."""

import os
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import click

import aiordma

from .._base.partial_file import PartialFile
from .._loop import off_loop


def fill(fd: int, window: memoryview) -> memoryview:
    """Shorter than `window` only at the end of the input."""
    filled = 0
    while filled < len(window) and (count := os.readv(fd, [window[filled:]])):
        filled += count
    return window[:filled]


def write_all(fd: int, name: str, data: memoryview) -> None:
    try:
        while data:
            data = data[os.write(fd, data) :]
    except BrokenPipeError:
        raise click.exceptions.Exit(1) from None  # the reader has all that it wants
    except OSError as error:
        raise _cannot_write(name, error) from None


@contextmanager
def writing(name: str) -> Iterator[None]:
    try:
        yield
    except aiordma.Error:
        raise  # the server's, or the connection's
    except OSError as error:
        raise _cannot_write(name, error) from None


def _cannot_write(name: str, error: OSError) -> click.ClickException:
    return click.ClickException(f"cannot write {name!r}: {error.strerror}")


def _own_fd(name: str) -> int | None:
    """This process's file descriptor that `name` stands for, if any.

    Renaming over what such a name leads to would destroy a file that is being appended to.
    """
    numbered = re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]+)", name)
    return int(numbered[1]) if numbered else {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}.get(name)


@asynccontextmanager
async def destination(name: str) -> AsyncIterator[int]:
    """A file descriptor to write to. A file appears under its name only when it is complete.

    It is left for the exit to close, since an abandoned thread may still be writing to it.
    """
    if (own := _own_fd(name)) is not None:
        yield own
        return
    if name.endswith("/") or (os.path.exists(name) and not os.path.isfile(name)):
        with writing(name):
            fd = await off_loop(partial(os.open, name, os.O_WRONLY))
        yield fd
        return
    with writing(name):
        unfinished = PartialFile(os.path.realpath(name))
    with unfinished:
        yield (fd := os.dup(unfinished.fd))
        with writing(name):
            await off_loop(partial(os.fsync, fd))
            unfinished.publish()
