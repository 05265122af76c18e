"""The limit on locked memory. Memory counts towards it once for each card that it is pinned on."""

import os
import re
import resource

from . import sysfs

REMEDY = (
    "raise the limit (ulimit -l unlimited; systemd: LimitMEMLOCK=infinity; "
    "Docker: --ulimit memlock=-1)"
)

_TIGHT = 1 << 30
_CAP_IPC_LOCK = 14
_FIRST_USER_NAMESPACE = 0xEFFFFFFD  # its inode number, which the kernel fixes


def limit() -> int | None:
    """The bytes this process may pin, or None if nothing limits it."""
    allowed = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if allowed == resource.RLIM_INFINITY:
        return None
    may_exceed = int(_status("CapEff"), 16) >> _CAP_IPC_LOCK & 1
    return None if may_exceed and not in_user_namespace() else allowed


def in_user_namespace() -> bool:
    """As in a rootless container. Root there has every capability, but none lifts the limit."""
    try:
        return os.stat("/proc/self/ns/user").st_ino != _FIRST_USER_NAMESPACE
    except OSError:  # the kernel was built without them
        return False


def used() -> int:
    """By the whole process, other libraries included."""
    return int(_status("VmPin")) << 10


def is_tight() -> bool:
    """Whether there is too little for host memory to be pinned on more than one card."""
    allowed = limit()
    return allowed is not None and allowed < _TIGHT


def can_spare(nbytes: int) -> bool:
    """For what only adds speed. Half of the limit is kept for memory that would else be copied."""
    allowed = limit()
    return allowed is None or used() + nbytes <= allowed // 2


def _status(field: str) -> str:
    found = re.search(rf"^{field}:\s*(\w+)", sysfs.read_all("/proc/self/status"), re.MULTILINE)
    return found[1] if found else "0"
