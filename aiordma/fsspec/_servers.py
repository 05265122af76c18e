"""Connections to object servers, which are shared and dialled again, and their errors as files'."""

import asyncio
import errno
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import aiordma
from aiordma import objects

from .._loop import Semaphore, current_driver
from ..sync._call import Call
from ..sync._thread import loop_thread
from ._paths import Place

T = TypeVar("T")


def blocking(call: Callable[..., Awaitable[T]], *arguments: Any, timeout: float | None = None) -> T:
    """Run `call` on the loop thread. Unlike with fsspec's `sync`, Ctrl-C cancels it."""
    return Call(loop_thread(), partial(call, *arguments), timeout).result


@contextmanager
def as_os_errors(place: Place) -> Iterator[None]:
    try:
        yield
    except aiordma.Error as error:
        if isinstance(error, KeyError):
            raise place.error(errno.ENOENT) from None
        if isinstance(error, OSError):
            raise
        number = errno.EINVAL if isinstance(error, ValueError) else errno.EIO
        number = errno.ENOTDIR if "both a file and a folder" in str(error) else number
        raise place.error(number, str(error)) from None


class _Server:
    """One loop's connection to one server."""

    def __init__(self, address: str, config: aiordma.Config | None) -> None:
        self._address, self._config = address, config
        self._connection: tuple[aiordma.Connection, objects.ObjectClient] | None = None
        self._dialling = Semaphore(1)
        self._was_up = False

    async def client(self) -> tuple[aiordma.Connection, objects.ObjectClient]:
        async with self._dialling:
            if self._connection is None or not self._connection[0].is_connected:
                # One that was there may be restarting. One that never was is a mistake.
                is_patient, self._was_up = self._was_up, False
                conn = await dial(self._address, self._config, wait_for_ready=is_patient)
                self._connection, self._was_up = (conn, client_of(conn)), True
            return self._connection


def client_of(conn: aiordma.Connection) -> objects.ObjectClient:
    client = objects.ObjectClient(conn)
    client._as_files = True
    return client


async def dial(
    address: str, config: aiordma.Config | None, *, wait_for_ready: bool = False
) -> aiordma.Connection:
    """A connection that ends with its loop at the latest, since fsspec closes nothing."""

    async def keep() -> None:
        try:
            await conn.wait_closed()
        finally:
            conn.abort()

    conn = await aiordma.connect(address, config=config, wait_for_ready=wait_for_ready)
    current_driver().spawn(keep)
    return conn


class Servers:
    """Any loop may use it, and so may a forked child's."""

    def __init__(self, config: aiordma.Config | None) -> None:
        self.config = config
        self._known: dict[tuple[asyncio.AbstractEventLoop, str], _Server] = {}

    async def run(
        self,
        place: Place,
        work: Callable[[objects.ObjectClient, str], Awaitable[T]],
        *,
        may_repeat: bool = True,
    ) -> T:
        """Await `work(client, key)`. If it `may_repeat`, it does once after the server is lost."""
        address, key = place.address, place.key
        if (server := self._known.get(name := (asyncio.get_running_loop(), address))) is None:
            self._known = {n: s for n, s in self._known.copy().items() if not n[0].is_closed()}
            server = self._known[name] = _Server(address, self.config)
        with as_os_errors(place):
            conn, client = await server.client()
            try:
                return await work(client, key)
            except (aiordma.BrokenError, objects.StoreError) as error:
                if error.errno == errno.ESHUTDOWN:  # it has done nothing, and will soon be gone
                    await conn.wait_closed()
                elif not (may_repeat and isinstance(error, aiordma.BrokenError)):
                    raise
                conn.abort()
            return await work((await server.client())[1], key)
