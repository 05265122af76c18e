"""What a buffer holds outside Python: its registrations with RDMA devices, and its memfd."""

import os
import threading
from collections.abc import Callable

import anyio

from .._base.errors import RegistrationError
from .._rdma.device import OpenDevice
from .._rdma.regions import Pinned
from .gpu import GpuMemory

# Pinning costs time for each page. Above this size it is worth the trip to a thread.
_PIN_IN_THREAD = 4 << 20


class Pins:
    """Pins one buffer's memory, at most once on each device, when verbs or `Buffer.pin` asks.

    It is separate from the `Buffer`, so that it can be closed after that has been collected.
    """

    def __init__(self, address: int, nbytes: int, owner: object, access: int, fd: int) -> None:
        self.address = address
        self.nbytes = nbytes
        self.fd = fd  # the memfd behind memory from `allocate`, else -1
        self.on_close: set[Callable[[Pins], None]] = set()  # may be called from any thread
        self._owner = owner
        self._access = access
        self.regions: dict[OpenDevice, Pinned] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._gpu_refusals: dict[
            str, tuple[object, ...]
        ] = {}  # by device: retrying is slow, and futile

    async def on(self, device: OpenDevice) -> Pinned:
        """The region on `device`, registered at first need."""
        if (region := self.regions.get(device)) is not None:
            return region
        if (refusal := self._gpu_refusals.get(device.name)) is not None:
            raise RegistrationError(*refusal)
        if self.nbytes < _PIN_IN_THREAD:
            return self._pin(device)
        return await anyio.to_thread.run_sync(self._pin, device, abandon_on_cancel=True)

    def _pin(self, device: OpenDevice) -> Pinned:
        # A cancelled caller leaves this running in its thread, and may close everything meanwhile.
        owner = self._owner
        if owner is None:
            raise RegistrationError("the buffer is closed")
        with self._lock, device.kept_open():
            region = self.regions.get(device)
            if region is None:
                export = owner.export if isinstance(owner, GpuMemory) else None
                try:
                    region = Pinned(device, self.address, self.nbytes, self._access, owner, export)
                except RegistrationError as error:
                    if export is not None:
                        self._gpu_refusals[device.name] = error.args
                    raise
                self.regions[device] = region
        if self._closed:
            self.unpin()
        return region

    @property
    def route(self) -> str:
        """How a card reaches it, if it is on a GPU."""
        return "dma-buf" if any(r.by_dmabuf for r in list(self.regions.values())) else "peermem"

    def pinned_bytes(self) -> int:
        return self.nbytes * len(self.regions)

    def unpin(self) -> None:
        while True:
            try:
                _, region = self.regions.popitem()
            except KeyError:
                return
            region.close()

    def close(self) -> None:
        self._closed = True
        self.unpin()
        self._owner = None
        for callback in list(self.on_close):
            callback(self)
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)
