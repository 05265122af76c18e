"""Open devices, shared by every connection and buffer of the process."""

import ctypes
import errno
import os
import resource
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .. import _fork
from .._errors import RegistrationError
from .._log import log, size_text
from . import binding

RAISE_MEMLOCK = (
    "raise the limit (ulimit -l unlimited; systemd: LimitMEMLOCK=infinity; "
    "Docker: --ulimit memlock=-1)"
)

FORK_REMEDY = "use Linux 5.12 or later, or set RDMAV_FORK_SAFE=1"

_EVENT_TEXT = {
    0: "completion queue overrun",
    1: "queue pair failed",
    8: "device failed",
    10: "port went down",
}
_DEVICE_FATAL = 8
_FAULTS = {2, 3, *_EVENT_TEXT}  # with a queue pair's request and access errors

# Reentrant, because the garbage collector may unpin a buffer at any moment.
_lock = threading.RLock()
_open: dict[tuple[str, str], "OpenDevice"] = {}
_pinned_bytes = 0


def _forget_parents_devices() -> None:
    global _lock, _pinned_bytes
    _lock, _pinned_bytes = threading.RLock(), 0
    for device in _open.values():
        device.inherited = True
    _open.clear()


def fork_is_safe() -> bool:
    """Before Linux 5.12, a parent that writes after a fork gets new pages, and the card the old."""
    try:
        return bool(ctypes.CDLL("libibverbs.so.1").ibv_is_fork_initialized())
    except (OSError, AttributeError):
        return True  # there is no way to tell


def _warn_of_unsafe_fork() -> None:
    if _pinned_bytes and not fork_is_safe():
        log("warning", "this kernel may corrupt pinned memory after a fork", remedy=FORK_REMEDY)


os.register_at_fork(after_in_child=_forget_parents_devices, after_in_parent=_warn_of_unsafe_fork)


@contextmanager
def events_held_off() -> Iterator[None]:
    """For destroying a queue. That waits, with the GIL, for any event that a thread has fetched."""
    with _lock:
        yield


def pinned_bytes() -> int:
    return _pinned_bytes


def _count_pinned(nbytes: int) -> None:
    global _pinned_bytes
    with _lock:
        _pinned_bytes += nbytes


def _command_descriptors() -> set[int]:
    """The ibverbs package does not say which descriptor a context has, so look for it."""
    found = set()
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if os.readlink(entry).startswith("/dev/infiniband/uverbs"):
                found.add(int(entry.name))
    return found


class OpenDevice:
    """A context that closes when its last user releases it."""

    def __init__(self, library: binding.Binding, name: str) -> None:
        self.name = name
        self.binding = library.NAME
        before = _command_descriptors()
        self.context = library.open_device(name)
        descriptors = _command_descriptors() - before | {self.context.event_fd}
        self._descriptors = [_fork.Descriptor(fd, owned=False) for fd in descriptors]
        self.inherited = self._gone = False
        self.observers: set[Callable[[], None]] = set()  # called from any thread after a fault
        self._users = 0

    @staticmethod
    def acquire(library: binding.Binding, name: str) -> "OpenDevice":
        with _lock:
            device = _open.get((library.NAME, name))
            if device is None:
                device = _open[library.NAME, name] = OpenDevice(library, name)
            return device.share()

    @staticmethod
    def acquire_those_in_use() -> list["OpenDevice"]:
        with _lock:
            return [device.share() for device in list(_open.values())]

    def share(self) -> "OpenDevice":
        with _lock:
            self._users += 1
        return self

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        with _lock:
            if not self._users:
                raise RegistrationError(errno.ENODEV, f"{self.name} is no longer open")
            self.share()
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        with _lock:
            self._users -= 1
            if self._users or self.inherited:
                return
            self._retire()
            for descriptor in self._descriptors:
                descriptor.close()
            with suppress(OSError):  # the device may have been removed
                self.context.close()

    def _retire(self) -> None:
        with _lock:
            if _open.get((self.binding, self.name)) is self:
                del _open[self.binding, self.name]

    def handle_events(self) -> bool:
        """Acknowledge asynchronous events. Returns False once the device is gone for good."""
        with _lock:
            events = self.context.take_events()
        for event in events:
            if event in _EVENT_TEXT:
                log("warning", "RDMA device event", device=self.name, what=_EVENT_TEXT[event])
        if _FAULTS.intersection(events):  # each observer makes slow calls to the card
            for observer in list(self.observers):
                observer()
        if _DEVICE_FATAL in events:
            self._gone = True
            self._retire()
        return not self._gone


class Pinned:
    """A registered region, which keeps its memory and its device alive."""

    def __init__(
        self,
        device: OpenDevice,
        address: int,
        length: int,
        access: int,
        owner: object,
        export: Callable[[], tuple[int, int, int]] | None = None,
    ) -> None:
        """`export` is for GPU memory, and gives a dma-buf's descriptor, address and length."""
        failure = f"cannot register {size_text(length)} on {device.name}"
        largest = device.context.limits.max_region
        if length > largest:
            raise RegistrationError(
                errno.EINVAL,
                f"{failure}: its largest region is {size_text(largest)}. "
                "Remedy: use several smaller buffers.",
            )
        self.by_dmabuf, no_dmabuf = False, None
        if export is not None:
            try:
                self._region = _register_dmabuf(device.context, *export(), access)
                self.by_dmabuf = True
            except OSError as error:
                no_dmabuf = error
        try:
            if not self.by_dmabuf:  # with nvidia-peermem loaded, this takes a GPU's address too
                self._region = device.context.register(address, length, access)
        except OSError as error:
            code = error.errno or errno.EIO
            cause = _explain_gpu(no_dmabuf) if no_dmabuf else _explain(code, length)
            failure += f" ({errno.errorcode.get(code, code)}). {cause}"
            raise RegistrationError(code, failure) from None
        self.lkey, self.rkey = self._region.lkey, self._region.rkey
        self._device = device.share()
        self._owner = owner
        self._length = length
        _count_pinned(length)

    def close(self) -> None:
        if not self._device.inherited:
            _count_pinned(-self._length)
            with suppress(OSError):
                self._region.close()
        self._device.release()
        self._owner = None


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


def memlock_limit() -> int | None:
    """The bytes this process may pin, or None if nothing limits it."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    may_exceed = int(_process_status("CapEff"), 16) >> 14 & 1  # CAP_IPC_LOCK
    return None if limit == resource.RLIM_INFINITY or may_exceed else limit


def _process_status(field: str) -> str:
    return Path("/proc/self/status").read_text().partition(f"\n{field}:")[2].split()[0]


def _explain(code: int, length: int) -> str:
    limit = memlock_limit()
    pinned = int(_process_status("VmPin")) << 10
    # A range can straddle a page at each end, and whole pages count.
    over = limit is not None and pinned + length + 2 * resource.getpagesize() > limit
    if code in (errno.ENOMEM, errno.EPERM) and limit is not None and over:
        return (
            f"Cause: registering pins memory, RLIMIT_MEMLOCK allows only {size_text(limit)}, "
            f"and {size_text(pinned)} is pinned already. Remedy: register less, or {RAISE_MEMLOCK}."
        )
    return (
        f"Cause: {os.strerror(code)}; a mapped file or read-only mapping often cannot be pinned. "
        "Remedy: use memory from aiordma.allocate."
    )
