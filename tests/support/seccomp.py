"""A container's seccomp filter, for a process that a test has started."""

import ctypes
import errno
import platform
import struct

_NUMBERS = {"memfd_create": {"x86_64": 319, "aarch64": 279, "ppc64le": 360}}
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _FILTER_MODE = 22, 38, 2
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_FAIL, _ALLOW = 0x50000, 0x7FFF0000


def deny_system_call(name):
    """For good, in this thread and those that it starts."""
    steps = [
        (_LOAD, 0, 0, 0),
        (_JUMP_IF_EQUAL, 0, 1, _NUMBERS[name][platform.machine()]),
        (_RETURN, 0, 0, _FAIL | errno.EPERM),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl, unused = ctypes.CDLL(None).prctl, [ctypes.c_ulong(0)] * 3
    assert prctl(_PR_SET_NO_NEW_PRIVS, ctypes.c_ulong(1), *unused) == 0
    assert prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_FILTER_MODE), program) == 0
