"""Every error aiordma raises about a connection, a message or remote memory.

Error
├── ConnectError        also ConnectionError
│   ├── AuthError
│   ├── VersionError    not public
│   └── BusyError       not public
├── EndOfQueue          also anyio.EndOfStream
├── ClosedError         also anyio.ClosedResourceError
├── BrokenError         also anyio.BrokenResourceError and ConnectionError
├── QueueFull           also anyio.WouldBlock
├── QueueEmpty          also anyio.WouldBlock
├── MessageError        also ValueError
├── InUseError          also BufferError; not public
├── AccessError
│   └── UnusableMemoryError   also ValueError; not public
├── TransferError
├── RevokeError
└── RegistrationError   also OSError
"""

from typing import TypeVar

import anyio


class Error(Exception):
    """The root of aiordma's errors. It is raised as it is for one queue or grant too many."""


class ConnectError(Error, ConnectionError):
    """No connection came about."""


class AuthError(ConnectError):
    """The two sides do not hold the same secret."""


class VersionError(ConnectError):
    """The two sides speak different versions of the protocol, so dialling again cannot help."""


class BusyError(ConnectError):
    """The listener has no room just now, and asks to be dialled again."""


class EndOfQueue(Error, anyio.EndOfStream):
    """The peer finished cleanly, and everything it sent was read."""


class ClosedError(Error, anyio.ClosedResourceError):
    """This side closed the queue, grant, listener or connection."""


class BrokenError(Error, anyio.BrokenResourceError, ConnectionError):
    """The peer aborted, died or no longer reads, or the network failed."""


class QueueFull(Error, anyio.WouldBlock):
    """The whole message does not fit now. None of it will be delivered."""


class QueueEmpty(Error, anyio.WouldBlock):
    """No message is waiting."""


class MessageError(Error, ValueError):
    """A message is too large, or not of the queue's type. The queue goes on."""


class AccessError(Error):
    """A descriptor is malformed, stale, revoked, out of range or lacks the right.

    It is also raised for local memory that cannot serve and for a page out of range, and is then a
    `ValueError` too.
    """


class TransferError(Error):
    """A read or write was allowed, but failed on the way. The connection goes on."""


class RevokeError(Error):
    """The peer may still touch the memory: do not reuse it until the peer has ended."""


class RegistrationError(Error, OSError):
    """Memory could not be pinned."""


class InUseError(Error, BufferError):
    """A buffer cannot be closed yet. Callers catch it as `BufferError` or `Error`."""


class UnusableMemoryError(AccessError, ValueError):
    """Local memory cannot serve as asked. Callers catch it as either base."""


class NoViewError(TypeError, BufferError):
    """A buffer has no buffer protocol. Callers catch it as either base."""


class WrongLoopError(RuntimeError):
    """A call was made from another thread or event loop. Callers catch it as `RuntimeError`."""


class LoopEnded(Exception):
    """The event loop shut down under an open connection. Users see it as `BrokenError`."""


class ProtocolError(Exception):
    """The peer broke the wire protocol. Users see it as `BrokenError` or `ConnectError`."""


E = TypeVar("E", bound=Error)


def with_cause(kind: type[E], failure: str, cause: str) -> E:
    """An error that says what failed and why, and keeps the why for `cause_of`."""
    error = kind(f"{failure}: {cause}")
    vars(error)["_cause"] = cause
    return error


def cause_of(error: Error) -> str:
    """For an add-on, whose own error should not name a queue that the program never opened."""
    return str(vars(error).get("_cause", error))


def fresh(error: Error) -> Error:
    """Copy a stored error, since raising one object many times chains every traceback to it."""
    return type(error)(*error.args)
