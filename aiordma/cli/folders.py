"""``aiordma objects get``, ``put`` and ``rm`` with ``-r``: many files at once, under one bar."""

import os
import secrets
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress

import click

from aiordma.objects import ObjectClient

from .._base.log import printable
from .._loop import run_all
from ..objects._errors import TooShort
from ..objects._store import PARTIAL, checked_key, flaw_of
from . import files

_AT_ONCE = 16
_WINDOW = 2 << 20  # for each of those
_SHORT = 256 << 10


def prefix_of(key: str) -> str:
    """`.`, `/` and the empty key all mean the whole store."""
    names = [name for name in key.split("/") if name not in ("", ".")]
    return checked_key("/".join(names)) + "/" if names else ""


async def _each(label: str, keys: list[str], step: Callable[[str], Awaitable[None]]) -> None:
    async def work(remaining: Iterator[str]) -> None:
        for key in remaining:
            await step(key)
            bar.update(1)

    hidden, label = not sys.stderr.isatty(), printable(label, 40)
    with click.progressbar(keys, label=label, hidden=hidden, show_pos=True, file=sys.stderr) as bar:
        remaining = iter(keys)
        await run_all(*[lambda: work(remaining)] * _AT_ONCE)


async def _keys_under(key: str, client: ObjectClient) -> list[str]:
    keys = await client.list(prefix := prefix_of(key))
    for listed in keys:
        if not listed.startswith(prefix) or flaw_of(listed):
            raise click.ClickException(f"the server listed {listed[:200]!r}, which it must not")
    return keys


def _nothing_under(key: str) -> click.ClickException:
    return click.ClickException(f"there is no object under {prefix_of(key)!r}")


async def remove(key: str, client: ObjectClient) -> None:
    async def delete(key: str) -> None:
        with suppress(KeyError):
            await client.delete(key)

    if not key:  # as an unset variable gives
        raise click.UsageError("KEY is empty; to remove every object, give /")
    if keys := await _keys_under(key, client):
        await _each(key, keys, delete)
    elif prefix_of(key):
        await client.delete(prefix_of(key)[:-1])


async def get(key: str, folder: str, client: ObjectClient) -> None:
    top, made, skipped = os.path.realpath(folder), set(), len(prefix_of(key))
    windows: list[memoryview] = []  # those that no download is using

    async def fetch(key: str) -> None:
        parent = os.path.dirname(path := os.path.join(top, key[skipped:]))
        if parent not in made:
            if os.path.commonpath([top, os.path.realpath(parent)]) != top:
                raise click.ClickException(f"{key!r} would leave {folder!r}, by a symbolic link")
            with files.writing(parent):
                os.makedirs(parent, exist_ok=True)
            made.add(parent)
        unfinished = f"{parent}/{PARTIAL}{secrets.token_hex(8)}"
        with files.writing(path):
            fd = os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        window = windows.pop() if windows else memoryview(bytearray(_WINDOW))
        try:
            await _download(client, key, window, lambda data: files.write_all(fd, path, data))
            with files.writing(path):
                os.replace(unfinished, path)  # which replaces a link, and does not follow it
        except BaseException:
            os.unlink(unfinished)
            raise
        finally:
            os.close(fd)
            windows.append(window)

    if not (keys := await _keys_under(key, client)):
        raise _nothing_under(key)
    await _each(key, keys, fetch)


async def _download(
    client: ObjectClient, key: str, window: memoryview, write: Callable[[memoryview], None]
) -> None:
    try:
        write(await client.get(key, into=window[:_SHORT]))
    except TooShort:
        async with client.open(key) as reader:
            while count := await reader.readinto(window):
                write(window[:count])


async def put(key: str, folder: str, client: ObjectClient) -> None:
    """Links to files are followed, and links to folders are not."""
    prefix, paths = prefix_of(key), dict[str, str]()

    def refuse(error: OSError) -> None:
        raise click.ClickException(f"cannot read {error.filename!r}: {error.strerror}")

    async def chunks(fd: int) -> AsyncIterator[memoryview]:
        window = memoryview(bytearray(min(os.fstat(fd).st_size + 1, _WINDOW)))
        while len(chunk := files.fill(fd, window)):
            yield chunk

    async def store(key: str) -> None:
        try:
            fd = os.open(paths[key], os.O_RDONLY)
        except OSError as error:
            return refuse(error)
        try:
            await client.put(key, chunks(fd))
        finally:
            os.close(fd)

    for parent, folders, names in os.walk(folder, onerror=refuse):
        for path in (os.path.join(parent, name) for name in (*folders, *names)):
            if os.path.isfile(path):  # every key is checked before the first is stored
                paths[checked_key(prefix + os.path.relpath(path, folder))] = path
            elif os.path.islink(path) or not os.path.isdir(path):
                click.echo(f"Left out {path!r}, which is not a plain file", err=True)
    await _each(key, sorted(paths), store)
