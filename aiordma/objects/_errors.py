"""What can be wrong with a request. Each is also the built-in error that a caller would expect."""

import errno

import aiordma


class RangeError(aiordma.Error, ValueError):
    """The range does not lie within the object."""


class StoreError(aiordma.Error, OSError):
    """The store could not do it, and the old object stays.

    `errno` says why: for example, `ENOSPC` for a full disk, or `ESHUTDOWN` from a server that is
    shutting down.
    """


class ChangedError(StoreError):
    """The object is no longer the version that was being read, or was asked for."""


class NoSuchKey(aiordma.Error, KeyError):
    def __str__(self) -> str:
        return f"there is no object {self.args[0]!r}"


class BadKey(aiordma.Error, ValueError):
    pass


class TooShort(aiordma.AccessError, ValueError):
    pass


class Forbidden(StoreError, PermissionError):
    pass


class Exists(StoreError, FileExistsError):
    pass


def exists_error() -> Exists:
    return Exists(errno.EEXIST, "there is such an object already")


def clash_error(key: str) -> BadKey:
    return BadKey(f"{key!r} clashes with another key: a name cannot be both a file and a folder")


def changed_error() -> ChangedError:
    return ChangedError(errno.ESTALE, "it is no longer the version that was asked for")
