"""Pinning memory on a device, and saying why that failed."""

import errno
import os
import resource
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from .._base.errors import RegistrationError
from .._base.log import size_text
from .._base.raw import let_children_inherit
from .._base.workers import run_in_thread
from . import binding, memlock
from .device import OpenDevice, count_pinned

when_short: list[Callable[[], None]] = []  # each closes regions that only add speed, in any thread


class Pinned:
    """A registered region, which keeps its device alive, and the memory's `owner` if given one.

    Making one blocks for a time that grows with its size, so do that in a thread.
    """

    def __init__(
        self,
        device: OpenDevice,
        address: int,
        length: int,
        access: int,
        owner: object = None,
        export: Callable[[], tuple[int, int, int]] | None = None,
    ) -> None:
        """`export` is for GPU memory, and gives a dma-buf's file descriptor, address and length."""
        failure = f"cannot register {size_text(length)} on {device.name}"
        largest = device.context.limits.max_region
        if length > largest:
            raise RegistrationError(
                errno.EINVAL,
                f"{failure}: its largest region is {size_text(largest)}. "
                "Remedy: use several smaller buffers.",
            )
        finish_unpinning()  # or what is being unpinned would count against the limit
        self.by_dmabuf, no_dmabuf = False, None
        if export is not None:
            try:
                self._region = _register_dmabuf(device.context, *export(), access)
                self.by_dmabuf = True
            except OSError as error:
                no_dmabuf = error
        try:
            if not self.by_dmabuf:  # with nvidia-peermem loaded, this takes a GPU's address too
                self._region = _register(device.context, address, length, access)
        except OSError as error:
            code = error.errno or errno.EIO
            cause = _explain_gpu(no_dmabuf) if no_dmabuf else _explain(code, length)
            failure += f" ({errno.errorcode.get(code, code)}). {cause}"
            raise RegistrationError(code, failure) from None
        if export is None:
            let_children_inherit(address, length)  # in case anyone has called `ibv_fork_init`
        self.lkey, self.rkey = self._region.lkey, self._region.rkey
        self._device = device.share()
        self._owner = owner
        self._length = length
        count_pinned(length)

    def close(self) -> None:
        """Let go of the memory at once, and deregister in a thread. No work may still use it.

        The kernel holds the pinned pages until then, so the memory's owner may free it meanwhile.
        """
        self._owner = None
        if not self._device.inherited:
            count_pinned(-self._length)
            _unpinning.regions.append((self._region, self._device))
            if not _unpinning.is_due:  # a long list closes thousands in a row
                _unpinning.is_due = True
                run_in_thread(finish_unpinning)


class _Unpinning:
    def __init__(self) -> None:
        self.regions: deque[tuple[binding.Region, OpenDevice]] = deque()
        self.lock = threading.RLock()
        self.is_due = False  # a call of `finish_unpinning` is yet to look at `regions`


_unpinning = _Unpinning()
os.register_at_fork(after_in_child=_unpinning.__init__)  # type: ignore[misc]


def finish_unpinning() -> None:
    """Block until every region that has been closed is deregistered."""
    with _unpinning.lock:
        _unpinning.is_due = False
        while _unpinning.regions:
            region, device = _unpinning.regions.popleft()
            with suppress(OSError):  # the device may have been removed
                region.close()
            device.release()


def _register(context: binding.Context, address: int, length: int, access: int) -> binding.Region:
    try:
        return context.register(address, length, access)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
    for give_way in when_short:
        give_way()
    finish_unpinning()
    return context.register(address, length, access)


def _register_dmabuf(
    context: binding.Context, fd: int, address: int, length: int, access: int
) -> binding.Region:
    try:
        return context.register_dmabuf(fd, address, length, access)
    finally:
        os.close(fd)  # the region holds a reference of its own


def _explain_gpu(no_dmabuf: OSError) -> str:
    return (
        f"Cause: it is GPU memory, and both peermem and dma-buf failed ({no_dmabuf}). "
        "Remedy: use NVIDIA's open kernel driver for dma-buf, or `modprobe nvidia-peermem`."
    )


def _explain(code: int, length: int) -> str:
    limit, pinned = memlock.limit(), memlock.used()
    # A range can straddle a page at each end, and whole pages count.
    over = limit is not None and pinned + length + 2 * resource.getpagesize() > limit
    if code in (errno.ENOMEM, errno.EPERM) and limit is not None and over:
        return (
            f"Cause: registering pins memory, RLIMIT_MEMLOCK allows only {size_text(limit)}, "
            f"and {size_text(pinned)} is pinned already. "
            f"Remedy: register less, or {memlock.REMEDY}."
        )
    return (
        f"Cause: {os.strerror(code)}; a mapped file or read-only mapping often cannot be pinned. "
        "Remedy: use memory from aiordma.allocate."
    )
