"""``aiordma objects``: serve a folder as an object store, and get, put, list and remove objects."""

import asyncio
import datetime
import itertools
import os
import re
import signal
import stat
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import PurePosixPath

import click

import aiordma
from aiordma.objects import DirectoryStore, ObjectClient, ObjectService

from .._base.address import parse_peer_address
from .._base.log import printable, size_text
from .._base.secret import secret_of
from .._loop import off_loop, run_all
from . import files, folders
from .common import load_config, run, transport_option, where

_WINDOW = 16 << 20
_GRACE = 10.0
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

server_option = click.option(
    "--server", "-s", metavar="HOST[:PORT]", help="By default, that of KEY's URL, or 127.0.0.1."
)
recursive_option = click.option(
    "--recursive",
    "-r",
    is_flag=True,
    help="A whole folder: every key that begins with KEY and a /.",
)


@click.group()
def objects() -> None:
    """Serve a folder, and move files to and from it.

    A KEY or PREFIX may be a whole URL, such as aiordma://node1:7471/model/weights. `model`,
    `/model` and `./model` are the same key. On a terminal, the commands show their progress.
    """


@objects.command()
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False))
@click.option(
    "--listen",
    "-l",
    default="127.0.0.1",
    show_default=True,
    metavar="HOST[:PORT]",
    help="Give 0.0.0.0 to let other hosts in. The port is 7471 unless you give one.",
)
@click.option("--read-only", is_flag=True, help="Refuse put and rm.")
@transport_option
def serve(folder: str, listen: str, read_only: bool, transport: str | None) -> None:
    """Serve the files under DIR, until Ctrl-C or SIGTERM.

    Only clients that have this side's secret are let in: see `aiordma secret`.
    """
    config = load_config(transports=transport)

    async def main() -> None:
        service = ObjectService(DirectoryStore(folder), read_only=read_only)
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop.set)
        async with aiordma.serve(service, listen, config=config) as server:
            click.echo(f"Serving {printable(folder)} on {where(listen, server.port)}")
            if (secret := secret_of(config)).value is not None:
                click.echo(f"Clients need this side's secret: {secret.remedy()}", err=True)
            await stop.wait()
            await server.shutdown(_GRACE)

    run(main())


def _located(server: str | None, *typed: str) -> tuple[str, list[str]]:
    """The server, and each key without empty or `.` parts. One that meant a folder ends in `/`."""
    servers, keys = [] if server is None else [server], []
    for text in typed:
        if url := re.match(r"([a-zA-Z][\w+.-]*://[^/]*)(.*)", text, re.DOTALL):
            servers.append(url[1])
            text = url[2] or "/"
        *above, last = text.split("/")
        names = [name for name in (*above, last) if name not in ("", ".")]
        keys.append("/".join(names) + "/" * (bool(names) and last in ("", ".")))
    if any("@" in each for each in servers):  # which is not shown, since a secret may be before it
        raise click.UsageError("an address takes no user or secret; set AIORDMA_SECRET")
    try:
        if len(set(map(parse_peer_address, servers))) > 1:
            raise ValueError(
                f"give one server, not {' and '.join(map(repr, dict.fromkeys(servers)))}"
            )
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    return servers[0] if servers else "127.0.0.1", keys


def _as_client(
    server: str, transport: str | None, work: Callable[[ObjectClient], Awaitable[None]]
) -> None:
    config = load_config(transports=transport)

    async def main() -> None:
        task = asyncio.current_task()
        assert task is not None
        for number in (signal.SIGTERM, signal.SIGHUP):  # as for Ctrl-C: a partial file must go
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        async with aiordma.connect(server, config=config) as conn:
            await work(ObjectClient(conn))

    try:
        run(main())
    except asyncio.CancelledError:
        raise click.Abort from None


@contextmanager
def _progress(key: str, size: int | None) -> Iterator[Callable[[int], None]]:
    moved = 0

    def advance(nbytes: int) -> None:
        nonlocal moved
        moved += nbytes
        bar.update(nbytes, moved)

    with click.progressbar(
        itertools.count(),
        size,
        label=printable(key, 40),
        hidden=not sys.stderr.isatty(),
        item_show_func=lambda nbytes: size_text(nbytes or moved),
        file=sys.stderr,
    ) as bar:
        yield advance


@objects.command()
@click.argument("key")
@click.argument("file", required=False)
@recursive_option
@server_option
@transport_option
def get(
    key: str, file: str | None, recursive: bool, server: str | None, transport: str | None
) -> None:
    """Fetch KEY into FILE. That may be a folder, or - for standard output.

    With -r, FILE is the folder that gets what is under KEY. By default it has KEY's last name.
    """
    server, (key,) = _located(server, key)
    if recursive:
        if file == "-":
            raise click.UsageError("a folder cannot go to standard output")
        folder = file or PurePosixPath(key).name or "."
        return _as_client(server, transport, partial(folders.get, key, folder))
    file = file or "."
    if file != "-" and os.path.isdir(file):
        file = os.path.join(file, PurePosixPath(key).name)

    async def work(client: ObjectClient) -> None:
        async def fetch(window: memoryview) -> None:
            counts.append(await reader.readinto(window))

        async with (
            folders.one_object(key, client),
            client.open(key) as reader,
            files.destination(file) as output,
        ):
            size = min(reader.size, _WINDOW)
            filling, spare = (memoryview(aiordma.allocate(size)) for _ in range(2))
            counts = [await reader.readinto(filling)]
            with _progress(key, reader.size) as advance:
                while count := counts.pop():
                    full, filling, spare = filling[:count], spare, filling
                    save = partial(off_loop, partial(files.write_all, output, file, full))
                    await run_all(save, partial(fetch, filling))
                    advance(count)

    _as_client(server, transport, work)


@objects.command()
@click.argument("key")
@click.argument("name", metavar="FILE")
@recursive_option
@server_option
@transport_option
@click.pass_context
def put(
    context: click.Context,
    key: str,
    name: str,
    recursive: bool,
    server: str | None,
    transport: str | None,
) -> None:
    """Store FILE, or standard input if it is -, as KEY. With -r, store a folder under KEY.

    If KEY ends in /, the file keeps its name under it.
    """
    typed = key
    server, (key,) = _located(server, key)
    if recursive:
        folder = click.Path(exists=True, file_okay=False).convert(name, None, context)
        return _as_client(server, transport, partial(folders.put, key, os.fsdecode(folder)))
    if typed and key[-1:] in ("", "/") and name != "-":
        key += os.path.basename(name)
    file = click.File("rb").convert(name, None, context)
    status = os.fstat(file.fileno())
    size = status.st_size if stat.S_ISREG(status.st_mode) else None

    async def chunks(advance: Callable[[int], None]) -> AsyncIterator[memoryview]:
        window = memoryview(aiordma.allocate(_WINDOW))
        while True:
            yield (chunk := await off_loop(partial(files.fill, file.fileno(), window)))
            advance(len(chunk))
            if len(chunk) < len(window):
                return

    async def work(client: ObjectClient) -> None:
        with _progress(key, size) as advance:
            await client.put(key, chunks(advance))

    _as_client(server, transport, work)


@objects.command()
@click.argument("prefix", default="")
@click.option("--long", "-l", is_flag=True, help="With each object's size and time.")
@server_option
@transport_option
def ls(prefix: str, long: bool, server: str | None, transport: str | None) -> None:
    """List the keys that begin with PREFIX."""
    server, (prefix,) = _located(server, prefix)

    async def work(client: ObjectClient) -> None:
        folders.prefix_of(prefix.rpartition("/")[0])  # which refuses what no key could begin with
        info = None
        async for info in client.scan(prefix):
            details = ""
            if long:
                when = datetime.datetime.fromtimestamp(info.modified)
                details = f"{info.size:>14}  {when:%Y-%m-%d %H:%M}  "
            try:
                click.echo(details + _CONTROL.sub(lambda match: printable(match[0]), info.key))
            except BrokenPipeError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the exit would flush, and fail
                raise click.exceptions.Exit(1) from None
        if info is None:
            await folders.say_what_is_left_out(prefix, client)

    _as_client(server, transport, work)


@objects.command()
@click.argument("keys", nargs=-1, required=True, metavar="KEY...")
@recursive_option
@click.option("--no-preserve-root", is_flag=True, help="Let -r / remove every object.")
@server_option
@transport_option
def rm(
    keys: tuple[str, ...],
    recursive: bool,
    no_preserve_root: bool,
    server: str | None,
    transport: str | None,
) -> None:
    """Delete objects."""
    server, doomed = _located(server, *keys)
    if "" in keys or ("" in doomed and not (recursive and no_preserve_root)):
        raise click.UsageError(
            "a KEY is empty or /, as an unset variable would make it; "
            "to remove every object, give -r --no-preserve-root /"
        )

    async def work(client: ObjectClient) -> None:
        for key in doomed:
            folders.prefix_of(key)  # a bad one is refused before anything goes
        for key in doomed:
            if recursive:
                await folders.remove(key, client)
            else:
                async with folders.one_object(key, client):
                    await client.delete(key)

    _as_client(server, transport, work)
