"""Connections to object servers, which are shared and dialled again, and their errors as files'."""

import asyncio
import errno
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import aiordma
from aiordma import objects

from .._connection.keeping import Dial
from ..sync._thread import loop_thread
from ..sync._twin import on_loop
from ._paths import Place

T = TypeVar("T")
Served = tuple[aiordma.Connection, objects.ObjectClient]


def blocking(call: Callable[..., Awaitable[T]], *arguments: Any, timeout: float | None = None) -> T:
    """Run `call` on the loop thread. Unlike with fsspec's `sync`, Ctrl-C cancels it."""
    return on_loop(loop_thread(), partial(call, *arguments), timeout).result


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


def _client_over(conn: aiordma.Connection) -> Served:
    client = objects.ObjectClient(conn)
    client._as_files = True
    return conn, client


class Servers:
    """Any loop may use it, and so may a forked child's."""

    def __init__(self, config: aiordma.Config | None) -> None:
        self.config = config
        self._known: dict[tuple[asyncio.AbstractEventLoop, str], Dial[Served]] = {}

    def dial(self, address: str, *, wait_for_ready: bool = False) -> Dial[Served]:
        return Dial(address, self.config, _client_over, wait_for_ready=wait_for_ready)

    def _shared(self, address: str) -> Dial[Served]:
        last = self._known.get(name := (asyncio.get_running_loop(), address))
        if last is not None and last.is_usable:
            return last
        # A server that was there may be restarting. One that never was is a mistake.
        dial = self.dial(address, wait_for_ready=last is not None and last.conn is not None)
        self._known = {n: d for n, d in self._known.copy().items() if not n[0].is_closed()}
        self._known[name] = dial
        return dial

    async def run(
        self,
        place: Place,
        work: Callable[[objects.ObjectClient, str], Awaitable[T]],
        *,
        may_repeat: bool = True,
    ) -> T:
        """Await `work(client, key)`. If it `may_repeat`, it does once after the server is lost."""
        key = place.key
        with as_os_errors(place):
            conn, client = await self._shared(place.address).result()
            try:
                return await work(client, key)
            except (aiordma.BrokenError, objects.StoreError) as error:
                if error.errno == errno.ESHUTDOWN:  # it has done nothing, and will soon be gone
                    await conn.wait_closed()
                elif not (may_repeat and isinstance(error, aiordma.BrokenError)):
                    raise
                conn.abort()
            return await work((await self._shared(place.address).result())[1], key)
