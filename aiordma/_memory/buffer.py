"""`Buffer`, and the ways to get one."""

import operator
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

from .._base.config import VerbsConfig
from .._base.errors import Error, InUseError
from .._base.raw import Closable, Memory, anchor_of, empty_view, reclaim
from .._loop import current_driver, off_loop
from .._rdma.default_devices import devices_to_pin_on
from .finding import directory
from .gpu import GpuMemory
from .loan import Loan, borrow
from .parts import flat_views, is_in_parts
from .pins import Pins, pin_all, pin_on_some, places_of, rights
from .shareable import map_shareable
from .views import Flat, anchor_under, flat_view, start_of


class Buffer(Closable):
    """Memory that is pinned once for each device, however many connections and views use it.

    Get one from `allocate` or `register`. It has a `len` and the buffer protocol, so
    `memoryview(buffer)`, `numpy.frombuffer` and `torch.frombuffer` give views of it. Every call
    recognises those, and uses the buffer's pins. One that is on a GPU, or was made of a list, has
    no such views: use the tensors'. It cannot be copied or pickled.

    Leaving `with` is `close`. After an exception, it instead closes when its last use ends.
    """

    def __init__(self, view: Flat, pins: Pins, release: Callable[[], object]) -> None:
        super().__init__(start_of(view), len(view), view, view.readonly)
        self._gpu = view if isinstance(view, GpuMemory) else None
        self._anchor, self._device = anchor_under(view), _device_of(view)
        self._loans: set[int] = set()  # their ids
        self._pins = pins
        self._finish = weakref.finalize(self, release)
        self._finish.atexit = False

    @property
    def device(self) -> str:
        """Where the memory is: ``"cpu"``, a GPU such as ``"cuda:0"``, or several with commas."""
        return self._device

    async def pin(self) -> None:
        """Pin now rather than at first use.

        It pins on the devices that connections would use for this memory or, with none open, on
        those that `Config()` would choose. Without an RDMA device there is nothing to do, nor for
        GPU memory while ``AIORDMA_VERBS_GPUDIRECT`` is false, nor for registered host memory before
        Linux 5.12.

        Raises:
            RegistrationError: with the size, the cause and the remedy.
        """
        with borrow(self, write=False) as loan, ExitStack() as held:
            if loan.gpu and not VerbsConfig().gpudirect:
                return
            if not (every := [pins for pins in loan.pins if pins.is_fork_safe]):
                return
            fixed, nearest = devices_to_pin_on(partial(places_of, every), held)
            driver = current_driver()
            driver.on_interrupt.append(lambda _: driver.fail(Error("it was interrupted")))
            if fixed:
                await off_loop(partial(pin_all, every, fixed), driver=driver)
            if nearest:
                await off_loop(partial(pin_on_some, every, nearest, sparingly=True), driver=driver)

    def close(self) -> None:
        """Unpin the memory and, if it is from `allocate`, free it. Dropping the buffer does too.

        `torch.frombuffer` and ``numpy.ndarray(buffer=...)`` hold no view, so they do not stop it
        from closing. The memory then stays until both they and the buffer have been dropped.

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

    def _close_when_unused(self) -> None:
        self._closing = True
        self._close_if_unused()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if exception and exception[0] is not None:
            # Its traceback may hold a view, and an error about that would hide the real one.
            self._close_when_unused()
        else:
            self.close()

    def __repr__(self) -> str:
        return f"<aiordma.Buffer of {len(self)} bytes{', closed' if self._owner is None else ''}>"


class _PartedBuffer(Buffer):
    """A list that has been checked. `borrow` hands out copies of its one lasting loan, `_whole`."""

    def __init__(self, views: list[Flat]) -> None:
        buffers: list[Buffer] = []

        def register_run(run: Flat) -> Buffer:
            buffers.append(register(run))
            return buffers[-1]

        # An empty part keeps its place, so that errors count parts as the program does.
        views = [view if len(view) else empty_view() for view in views]
        self._whole = whole = borrow(views, False, register=register_run)
        release = partial(_release_parts, whole, buffers, views)
        super().__init__(empty_view(), Pins(0, 0, None, 0), release)
        self._stand_for(views, whole.nbytes)
        self._device = ",".join(dict.fromkeys(_device_of(v) for v in views if len(v))) or "cpu"


def _device_of(view: Flat) -> str:
    return str(view.device) if isinstance(view, GpuMemory) else "cpu"


def _release_parts(whole: Loan, buffers: list[Buffer], views: list[Flat]) -> None:
    """A transfer that was given one of the tensors, and not the list, keeps that one pinned."""
    views.clear()
    whole.close()
    while buffers:
        buffers.pop()._close_when_unused()


def _pinned_apart(view: Flat, fd: int = -1, remote: bool = True) -> Buffer:
    owner = view if isinstance(view, GpuMemory) else anchor_of(view)
    pins = Pins(start_of(view), len(view), owner, rights(not view.readonly, remote), fd)
    return Buffer(view, pins, pins.close)


def allocate(nbytes: int) -> Buffer:
    """Allocate page-aligned, zeroed memory, which is the fastest kind on every transport.

    It holds one file descriptor. In the last eighth of ``ulimit -n``, or if it can have none, it
    does without: one warning is logged, and shm treats it as ordinary memory.
    """
    nbytes = operator.index(nbytes)
    if not 0 <= nbytes < 1 << 62:
        raise ValueError(f"cannot allocate {nbytes} bytes")
    memory, fd = map_shareable(nbytes)
    return directory.add(_pinned_apart(flat_view(memory), fd))


def register(memory: Any) -> Buffer:
    """Make a `Buffer` of a contiguous buffer, array or tensor that the program has, CUDA included.

    A list of them makes one buffer, of its parts laid end to end. The buffer keeps `memory` alive.
    If a tensor's storage is freed or moved meanwhile, using the buffer raises `AccessError`.
    """
    if is_in_parts(memory):
        return _PartedBuffer(flat_views(memory, in_place=True))
    view = flat_view(memory, in_place=True)
    outer = directory.containing(start_of(view), len(view))
    if outer is not None and outer._readonly <= view.readonly:
        anchor_under(view).notice_resizes()  # the pins watch only `outer`
        return Buffer(view, outer._pins, borrow(outer, write=False).close)
    return directory.add(_pinned_apart(view))


def scratch(mapping: Memory) -> Buffer:
    """Private pages to fetch a message into. No peer can reach them."""
    buffer = _pinned_apart(flat_view(mapping), remote=False)
    buffer._pins.prepare = partial(reclaim, mapping)  # they may have been in a `Reserve`
    return buffer
