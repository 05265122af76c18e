"""`Buffer`, the ways to get one, and `borrow`, by which grants and transfers use any memory."""

import operator
import weakref
from typing import Any, Self

from .._base.errors import InUseError, UnusableMemoryError
from .._base.raw import Closable, anchor_of, map_memory
from .._rdma.binding import LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE
from .._rdma.default_devices import acquire_default_devices
from .._rdma.device import OpenDevice
from .directory import Directory
from .gpu import GpuMemory
from .loan import Loan
from .pins import Pins
from .shareable import map_shareable
from .views import Flat, flat_view, start_of

_ALL_RIGHTS = LOCAL_WRITE | REMOTE_WRITE | REMOTE_READ


class Buffer(Closable):
    """Memory that is pinned once for each device, however many connections and views use it.

    Get one from `allocate` or `register`. It has the buffer protocol, so `memoryview(buffer)`,
    `numpy.frombuffer` and `torch.frombuffer` give views of it, and transfers recognise those.
    One on a GPU has no such views: use the tensor's.
    """

    def __init__(
        self, view: Flat, access: int, *, fd: int = -1, within: Loan | None = None
    ) -> None:
        super().__init__(start_of(view), len(view), view, view.readonly)
        if isinstance(view, GpuMemory):
            self._gpu, self._anchor, self._device = view, view.anchor, str(view.device)
        else:
            self._anchor, self._device = anchor_of(view), "cpu"
        self._loans: set[int] = set()  # their ids: unlike a count, safe to take back twice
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
        with borrow(self, write=False):
            devices = OpenDevice.acquire_those_in_use() or acquire_default_devices()
            try:
                for device in devices if len(self) else ():
                    await self._pins.on(device)
            finally:
                for device in devices:
                    device.release()

    def close(self) -> None:
        """Unpin the memory and, if it is from `allocate`, free it. Dropping the buffer does too.

        Memory under an array or tensor that holds no view, as from `torch.frombuffer`, is freed
        only after that has gone.

        Raises:
            BufferError: a grant, a transfer or a view still uses it.
        """
        if not self._close_if_unused():
            raise InUseError(
                f"the buffer is in use by {len(self._loans)} grants or transfers and "
                f"{self._exports} views; revoke, await or delete them first"
            )

    def _close_if_unused(self) -> bool:
        if self._loans or self._exports:
            return False
        self._owner = self._gpu = self._anchor = None
        self._finish()
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if exception and exception[0] is not None:
            # Its traceback may hold a view, and an error about that would hide the real one.
            self._closing = True
            self._close_if_unused()
        else:
            self.close()

    def __repr__(self) -> str:
        return f"<aiordma.Buffer of {len(self)} bytes{', closed' if self._owner is None else ''}>"


_directory: Directory[Buffer] = Directory()


def allocate(nbytes: int) -> Buffer:
    """Page-aligned, zeroed memory: the fastest kind on every transport.

    It holds one file descriptor unless those are scarce, and stays shared with forked children.
    """
    nbytes = operator.index(nbytes)
    if not 0 <= nbytes < 1 << 62:
        raise ValueError(f"cannot allocate {nbytes} bytes")
    memory, fd = map_shareable(nbytes)
    return _directory.add(Buffer(flat_view(memory), _ALL_RIGHTS, fd=fd))


def register(memory: Any) -> Buffer:
    """Make a `Buffer` of a contiguous buffer, array or tensor that the program has, CUDA included.

    The buffer keeps `memory` alive. If a tensor's storage is freed or moved meanwhile, using the
    buffer raises `AccessError`.
    """
    view = flat_view(memory, in_place=True)
    address = start_of(view)
    outer = _directory.containing(address, len(view))
    if outer is not None and outer._readonly <= view.readonly:
        return Buffer(view, 0, within=Loan(outer, address, len(view), view))
    return _directory.add(Buffer(view, REMOTE_READ if view.readonly else _ALL_RIGHTS))


def scratch(nbytes: int) -> Buffer:
    """Private pages for a peer to write a message into."""
    return Buffer(flat_view(map_memory(nbytes)), _ALL_RIGHTS)


def borrow(memory: Any, *, write: bool, remote: bool = False) -> Loan:
    """A loan of `memory`, from the `Buffer` that it lies in, or else from a temporary one.

    `write` says that it will be written to, and `remote` that the peer will access it directly.
    """
    if isinstance(memory, Buffer):
        address, nbytes, readonly = memory._address, memory._nbytes, memory._readonly
        buffer: Buffer | None = memory
        if memory._gpu is not None:
            memory = flat_view(memory)
        elif memory._anchor is not None:
            memory._anchor.check(address, nbytes, write and not readonly)
    else:
        memory = flat_view(memory, write=write)
        address, nbytes, readonly = start_of(memory), len(memory), memory.readonly
        buffer = _directory.containing(address, nbytes)
    if write and readonly:
        del memory  # a view in the traceback would keep the memory from being closed
        raise UnusableMemoryError("the memory is read-only, and it would have to be written to")
    if buffer is not None and not (write and buffer._readonly):
        return Loan(buffer, address, nbytes, memory)
    access = _ALL_RIGHTS if write else REMOTE_READ
    buffer = Buffer(memory, access if remote else access & LOCAL_WRITE)
    return Loan(buffer, address, nbytes, memory, temporary=True)
