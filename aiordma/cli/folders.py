"""``aiordma objects get``, ``put`` and ``rm`` with ``-r``: many files at once, under one bar."""

import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

import click

import aiordma
from aiordma.objects import ObjectClient, StoreError

from .._base.log import printable
from ..objects._store import checked_key, flaw_of
from ..objects._trees import (
    delete,
    download_to,
    for_each,
    has_keys,
    local_tree,
    make_folder,
    unlinked_keys,
    upload,
)
from . import files


def prefix_of(key: str) -> str:
    """The empty key means the whole store."""
    return checked_key(key.removesuffix("/")) + "/" if key else ""


@asynccontextmanager
async def one_object(key: str, client: ObjectClient) -> AsyncIterator[None]:
    """Says what is wrong if `key` is a folder."""
    is_folder = click.ClickException(f"{key or '/'!r} names a folder, which needs -r")
    if key[-1:] in ("", "/"):
        raise is_folder
    try:
        yield
    except KeyError:
        if await has_keys(client, key):
            raise is_folder from None
        raise


async def say_what_is_left_out(prefix: str, client: ObjectClient) -> None:
    """For a listing that is empty, as that of a folder is whose links all lead outside."""
    try:
        async for _ in client.scan(prefix, strict=True):
            break
    except StoreError as error:
        click.echo(f"Warning: {printable(str(error))}", err=True)


async def _each(label: str, keys: list[str], step: Callable[[str], Awaitable[object]]) -> None:
    async def counted(key: str) -> None:
        await step(key)
        bar.update(1)

    hidden, label = not sys.stderr.isatty(), printable(label, 40)
    with click.progressbar(keys, label=label, hidden=hidden, show_pos=True, file=sys.stderr) as bar:
        await for_each(keys, counted)


def _nothing_under(key: str) -> click.ClickException:
    return click.ClickException(f"there is no object under {prefix_of(key)!r}")


async def remove(key: str, client: ObjectClient) -> None:
    """A link goes, and not what it leads to."""
    was_there = key[-1:] not in ("", "/") and await delete(client, key)
    keys = await unlinked_keys(client, prefix_of(key))
    if key and not (keys or was_there):
        raise _nothing_under(key)
    await _each(key, keys, partial(delete, client))


async def get(key: str, folder: str, client: ObjectClient) -> None:
    """As `cp` does, it fetches all that it can, and then fails if anything is left out."""
    top, made, prefix = os.path.realpath(folder), set(), prefix_of(key)
    sizes, left_out = dict[str, int](), None

    async def fetch(key: str) -> None:
        parent = os.path.dirname(path := os.path.join(top, key[len(prefix) :]))
        if parent not in made:
            if os.path.commonpath([top, os.path.realpath(parent)]) != top:
                raise click.ClickException(f"{key!r} would leave {folder!r}, by a symbolic link")
            with files.writing(parent):
                make_folder(parent)
            made.add(parent)
        with files.writing(path):
            await download_to(client, key, sizes[key], path)

    try:
        async for info in client.scan(prefix, strict=True):
            sizes[info.key] = info.size
    except StoreError as error:
        left_out = error
    for listed in sizes:
        if not listed.startswith(prefix) or flaw_of(listed):
            raise click.ClickException(f"the server listed {listed[:200]!r}, which it must not")
    await _each(key, list(sizes), fetch)
    if left_out or not sizes:
        raise left_out or _nothing_under(key)


async def put(key: str, folder: str, client: ObjectClient) -> None:
    """As `cp` does, it stores all that it can, and then fails if anything is left out."""

    async def store(key: str) -> None:
        try:
            with open(paths[key], "rb") as file:
                await upload(client, key, file)
        except aiordma.Error:
            raise
        except OSError as error:
            raise click.ClickException(f"cannot read {paths[key]!r}: {error.strerror}") from None

    prefix, tree = prefix_of(key), local_tree(folder)
    # Every key is checked before the first is stored.
    paths = {checked_key(prefix + name): os.path.join(folder, name) for name in tree.files}
    await _each(key, sorted(paths), store)
    if tree.left_out:
        lines = (f"left out {error.filename!r}: {error.strerror}" for error in tree.left_out)
        raise click.ClickException("\n".join(lines))
