"""What memory holds outside Python: its registrations with RDMA devices, and its memfd.

It is compiled, so that a thread that pins is never paused while it refers to the memory's owner. A
caller that had been cancelled meanwhile could not resize or close that memory.
"""

import errno
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import Any

from .._base import fork
from .._base.errors import RegistrationError
from .._base.raw import Anchor
from .._rdma import forks, memlock
from .._rdma.binding import LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE
from .._rdma.device import OpenDevice
from .._rdma.regions import Pinned
from .._rdma.topology import Place
from .gpu import GpuMemory

_MOST_SAMPLED = 16  # parts in host memory whose place is looked up

NO_OWNER = Anchor()  # for pins that must not keep their memory alive


def rights(write: bool, remote: bool) -> int:
    """The least access by which memory can be written to, if `write`, and by a `remote` card."""
    access = LOCAL_WRITE | REMOTE_WRITE | REMOTE_READ if write else REMOTE_READ
    return access if remote else access & LOCAL_WRITE


class Pins:
    """Pins one range of memory, at most once on each device, when verbs or `Buffer.pin` asks.

    It is separate from the `Buffer`, so that it can be closed after that has been collected.
    """

    def __init__(
        self, address: int, nbytes: int, owner: Anchor | GpuMemory | None, access: int, fd: int = -1
    ) -> None:
        self.address = address
        self.nbytes = nbytes
        self.fd = fd  # the memfd behind memory from `allocate`, else -1
        self.on_close: dict[Callable[[Pins], None], None] = {}  # may be called from any thread
        self.prepare: Callable[[], object] | None = None  # called in the thread that pins
        self.regions: dict[OpenDevice, Pinned] = {}
        self.keys: dict[Hashable, Any] = {}  # what transports have worked out from the regions
        self.owner = owner
        self.access = access
        self._lock = threading.Lock()
        self._gpu_refusals: dict[str, tuple[object, ...]] = {}  # retrying is slow, and futile
        self._resize_block: object = None
        if fd >= 0:
            fork.notify(self)

    def _forked(self) -> None:
        self.fd = -1  # the child's memory is private

    @property
    def is_fork_safe(self) -> bool:
        return self.fd >= 0 or self.is_on_gpu or forks.fork_is_safe()

    @property
    def is_on_gpu(self) -> bool:
        return isinstance(self.owner, GpuMemory)

    @cached_property
    def places(self) -> frozenset[Place]:
        from . import place  # with ctypes, which only a host with several cards needs

        if isinstance(self.owner, GpuMemory):
            return place.of_gpu(self.owner.device.index)
        return place.of_host_memory(self.address, self.nbytes)

    def covers(self, start: int, end: int) -> bool:
        return self.address <= start and end <= self.address + self.nbytes

    def read_only_twin(self) -> "Pins":
        return Pins(self.address, self.nbytes, self.owner, REMOTE_READ, self.fd)

    def pin(self, device: OpenDevice) -> None:
        """It blocks, so call it in a thread. Whoever asked may close everything meanwhile."""
        try:
            with forks.no_fork(), self._lock, device.kept_open():
                if device not in self.regions:
                    self.regions[device] = self._register(device)
        finally:
            if self.owner is None:
                self.unpin()

    def _register(self, device: OpenDevice) -> Pinned:
        if (owner := self.owner) is None:
            raise RegistrationError("the buffer is closed")
        self._watch(owner.anchor if isinstance(owner, GpuMemory) else owner)
        # Host memory is not held here, so a cancelled caller may free or resize it at once.
        export = owner.export if isinstance(owner, GpuMemory) else None
        del owner
        if not self.is_fork_safe:
            cause = f"Cause: {forks.OLD_KERNEL}. Remedy: {forks.FORK_REMEDY}."
            raise RegistrationError(errno.ENOTSUP, f"cannot register this memory. {cause}")
        if (refusal := self._gpu_refusals.get(device.name)) is not None:
            raise RegistrationError(*refusal)
        if (prepare := self.prepare) is not None:
            prepare()
        access = self.access | device.payload_access
        try:
            return Pinned(device, self.address, self.nbytes, access, export=export)
        except RegistrationError as error:
            if export is not None:
                self._gpu_refusals[device.name] = error.args
            raise

    def _watch(self, anchor: Anchor) -> None:
        """Memory that is resized and then resized back may have its address, but other pages."""
        anchor.notice_resizes()
        if anchor.array is not None:  # numpy refuses to resize one that has a weak reference
            self._resize_block = weakref.ref(anchor.array)

    def pinned_bytes(self) -> int:
        return self.nbytes * len(self.regions)

    def let_go(self) -> None:
        """The program may free or resize the memory. The kernel holds the pages that are pinned."""
        self.owner, self._resize_block = self.owner and NO_OWNER, None

    def unpin(self) -> None:
        self.keys.clear()
        self._resize_block = None
        while True:
            try:
                _, region = self.regions.popitem()
            except KeyError:
                return
            region.close()

    def close(self) -> None:
        self.prepare = None
        self.owner = None
        self.unpin()
        for callback in list(self.on_close):
            callback(self)
        self.fd = -1


def pin_all(every: Iterable[Pins], devices: Iterable[OpenDevice]) -> None:
    """Pin on each device that can take all of it, and then raise the first failure. It blocks."""
    failures = []
    for device in devices:
        try:
            for pins in every:
                pins.pin(device)
        except RegistrationError as error:
            failures.append(error.args)
    if failures:
        raise RegistrationError(*failures[0])


def pin_on_some(every: list[Pins], devices: Iterable[OpenDevice], *, sparingly: bool) -> None:
    """Pin on each device that can take all of it, and raise only if none can. It blocks.

    If `sparingly`, devices after the first get it only while there is locked memory to spare.
    """

    def lacking(device: OpenDevice) -> int:
        return sum(pins.nbytes for pins in every if device not in pins.regions)

    failures, is_pinned = [], False
    for device in sorted(devices, key=lacking):
        if sparingly and is_pinned and lacking(device) and not memlock.can_spare(lacking(device)):
            break
        try:
            pin_all(every, [device])
            is_pinned = True
        except RegistrationError as error:
            failures.append(error.args)
    if failures and not is_pinned:
        raise RegistrationError(*failures[0])


def places_of(every: list[Pins]) -> frozenset[Place]:
    """Each GPU that has a part, and the NUMA nodes of a sample of the other parts."""
    on_gpus = [pins for pins in every if pins.is_on_gpu]
    sample = every[:: len(every) // _MOST_SAMPLED + 1]
    return frozenset(each for pins in (*on_gpus, *sample) for each in pins.places)


def gpu_route(every: Iterable[Pins]) -> str:
    """How a card reaches this memory, going by its first part that is pinned on a GPU."""
    regions = (each for pins in every if pins.is_on_gpu for each in list(pins.regions.values()))
    return "dma-buf" if (first := next(regions, None)) and first.by_dmabuf else "peermem"
