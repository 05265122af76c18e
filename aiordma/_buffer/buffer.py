"""`Buffer`, and finding the one that a view, array or tensor lies in."""

import bisect
import operator
import os
import threading
import weakref
from typing import Any, Self

from .._config import Config
from .._errors import ClosedError, InUseError, RegistrationError, UnusableMemoryError
from .._memory import Memory, map_memory, sealed_memfd
from .._rdma import binding, sysfs
from .._rdma.binding import LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE
from .._rdma.device import OpenDevice
from .gpu import GpuMemory
from .pins import Pins
from .views import flat_view, start_of

_ALL_RIGHTS = LOCAL_WRITE | REMOTE_WRITE | REMOTE_READ


class Buffer(Memory):
    """Memory that is pinned once for each device, however many connections and views use it.

    Get one from `allocate` or `register`. It has the buffer protocol, so `memoryview(buffer)`,
    `numpy.frombuffer` and `torch.frombuffer` give views of it, and transfers recognise those.
    One on a GPU has no such views: use the tensor's.
    """

    def __init__(
        self, memory: Any, access: int, *, fd: int = -1, within: "Loan | None" = None
    ) -> None:
        view = flat_view(memory)
        super().__init__(start_of(view), len(view), view, view.readonly)
        self._gpu = view if isinstance(view, GpuMemory) else None
        self._device = str(self._gpu.device) if self._gpu else "cpu"
        self._loans = 0
        if within is None:
            self._pins = Pins(self._address, len(view), view, access, fd)
        else:
            self._pins = within.pins
        self._finish = weakref.finalize(self, within.close if within else self._pins.close)
        self._finish.atexit = False

    @property
    def device(self) -> str:
        """Where the memory is: ``"cpu"``, or a GPU such as ``"cuda:0"``."""
        return self._device

    async def pin(self) -> None:
        """Pin now rather than at first use.

        It pins on the devices that connections use or, with none open, on those that `Config()`
        would choose. Without an RDMA device there is nothing to do.

        Raises:
            RegistrationError: with the size, the cause and the remedy.
        """
        with Loan(self, self._address, len(self), self):
            devices = OpenDevice.acquire_those_in_use() or _acquire_default_devices()
            try:
                for device in devices if len(self) else ():
                    await self._pins.on(device)
            finally:
                for device in devices:
                    device.release()

    def close(self) -> None:
        """Unpin the memory and, if it is from `allocate`, free it. Dropping the buffer does too.

        Raises:
            BufferError: a grant, a transfer or a view still uses it.
        """
        if self._loans or self._exports:
            raise InUseError(
                f"the buffer is in use by {self._loans} grants or transfers and {self._exports} "
                "views; revoke, await or delete them first"
            )
        self._finish()
        self._owner = self._gpu = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<aiordma.Buffer of {len(self)} bytes{', closed' if self._owner is None else ''}>"


def _acquire_default_devices() -> list[OpenDevice]:
    config = Config()
    names = [
        name
        for name in config.verbs.devices or sysfs.device_names()
        if "verbs" in config.transports and any(p.state == "ACTIVE" for p in sysfs.ports(name))
    ]
    devices: list[OpenDevice] = []
    try:
        for name in names if config.verbs.devices else names[:1]:
            devices.append(OpenDevice.acquire(binding.load(config.verbs.binding), name))
    except OSError as error:
        for device in devices:
            device.release()
        raise RegistrationError(f"cannot open {name}: {error}; run `aiordma doctor`") from None
    return devices


class Loan:
    """A range of a buffer that a grant or transfer is using. It keeps the memory alive."""

    def __init__(
        self, buffer: Buffer, address: int, nbytes: int, lender: object, *, passing: bool = False
    ) -> None:
        if buffer._owner is None:
            raise ClosedError("the buffer is closed")
        self.pins = buffer._pins
        self.address = address
        self.nbytes = nbytes
        # Not a view of `buffer`: slices left behind in a traceback would count as uses of it.
        self.view = memoryview(Memory(address, nbytes, buffer._owner, buffer._readonly))
        self.gpu = lender if isinstance(lender, GpuMemory) else None
        if buffer._gpu is not None:
            self.view = memoryview(b"")
        self._buffer: Buffer | None = buffer
        self._lender = lender
        self._passing = passing
        buffer._loans += 1

    def close(self) -> None:
        buffer, self._buffer = self._buffer, None
        if buffer is not None:
            self._lender = self.gpu = None
            self.view = memoryview(b"")
            buffer._loans -= 1
            if self._passing:
                buffer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Directory:
    """The program's buffers by address. Entries are weak, so a reused address finds nothing."""

    def __init__(self) -> None:
        self._entries: list[tuple[int, int, weakref.ref[Buffer]]] = []
        self._sweep_at = 16
        self._lock = threading.Lock()

    def add(self, buffer: Buffer) -> Buffer:
        with self._lock:
            if len(self._entries) >= self._sweep_at:
                self._entries = [entry for entry in self._entries if _live(entry[2]) is not None]
                self._sweep_at = 2 * len(self._entries) + 16
            entry = buffer._address, len(buffer), weakref.ref(buffer)
            bisect.insort(self._entries, entry, key=_START_AND_LENGTH)
        return buffer

    def containing(self, address: int, nbytes: int) -> Buffer | None:
        entries = self._entries
        index = bisect.bisect(entries, (address, 1 << 64), key=_START_AND_LENGTH)
        tries = 8  # only registered buffers can overlap, and missing one costs just a second pin
        while index and tries:
            index -= 1
            start, length, reference = entries[index]
            if (buffer := _live(reference)) is not None:
                if start <= address <= start + length - nbytes:
                    return buffer
                tries -= 1
        return None


def _live(reference: "weakref.ref[Buffer]") -> Buffer | None:
    buffer = reference()
    return buffer if buffer is not None and buffer._owner is not None else None


_START_AND_LENGTH = operator.itemgetter(0, 1)
_directory = _Directory()


def allocate(nbytes: int) -> Buffer:
    """Page-aligned, zeroed memory: the fastest kind on every transport.

    It holds one file descriptor, and stays shared with forked children.
    """
    nbytes = operator.index(nbytes)
    if not 0 <= nbytes < 1 << 62:
        raise ValueError(f"cannot allocate {nbytes} bytes")
    fd = sealed_memfd(nbytes)
    try:
        memory = map_memory(nbytes, fd)
    except BaseException:
        os.close(fd)
        raise
    return _directory.add(Buffer(memory, _ALL_RIGHTS, fd=fd))


def register(memory: Any) -> Buffer:
    """Make a `Buffer` of a contiguous buffer, array or tensor that the program has, CUDA included.

    The buffer keeps `memory` alive. Do not resize a tensor's storage meanwhile.
    """
    view = flat_view(memory)
    address = start_of(view)
    outer = _directory.containing(address, len(view))
    if outer is not None and outer._readonly <= view.readonly:
        return Buffer(view, 0, within=Loan(outer, address, len(view), view))
    return _directory.add(Buffer(view, REMOTE_READ if view.readonly else _ALL_RIGHTS))


def scratch(nbytes: int) -> Buffer:
    """Private pages for a peer to write a message into."""
    return Buffer(map_memory(nbytes), _ALL_RIGHTS)


def borrow(memory: Any, *, write: bool, remote: bool = False) -> Loan:
    """Use `memory` through the `Buffer` it lies in, or else through one made for the occasion."""
    if isinstance(memory, Buffer):
        address, nbytes, readonly = memory._address, len(memory), memory._readonly
        buffer: Buffer | None = memory
        if memory._gpu is not None:
            memory = flat_view(memory)
    else:
        memory = flat_view(memory)
        address, nbytes, readonly = start_of(memory), len(memory), memory.readonly
        buffer = _directory.containing(address, nbytes)
    if write and readonly:
        raise UnusableMemoryError("the memory is read-only, and it would have to be written to")
    if buffer is not None and not (write and buffer._readonly):
        return Loan(buffer, address, nbytes, memory)
    access = _ALL_RIGHTS if write else REMOTE_READ
    buffer = Buffer(memory, access if remote else access & LOCAL_WRITE)
    return Loan(buffer, address, nbytes, memory, passing=True)
