"""The object protocol's messages, and its errors as they are sent.

An operation is a short conversation on a queue, which both sides close when it is over. So
cancelling is only closing. The queues are numbered, and a client takes the lowest free one.
"""

import errno
from typing import Annotated, Any

import msgspec

import aiordma

from .._base.log import printable
from ._errors import BadKey, Forbidden, NoSuchKey, RangeError, StoreError
from ._store import ObjectInfo

VERSION = 1
CHANNELS = 128  # operations at once on one connection

_Size = Annotated[int, msgspec.Meta(ge=0)]


class Message(msgspec.Struct, array_like=True):
    pass


class Request(Message, tag=0):
    version: int
    operation: str
    key: str
    offset: _Size = 0
    length: _Size | None = None


class Window(Message, tag=1):
    """Memory for the server to fill with the next bytes of a get, or to read for a put."""

    remote: aiordma.RemoteBuffer


class Commit(Message, tag=2):
    pass


class Done(Message, tag=3):
    size: _Size = 0


class Info(Message, tag=4):
    info: ObjectInfo


class Keys(Message, tag=5):
    keys: list[str]


class Failure(Message, tag=6):
    kind: str
    text: str
    errno: int = 0


def channel(conn: aiordma.Connection, number: int) -> aiordma.Queue[Any]:
    kinds = Request | Window | Commit | Done | Info | Keys | Failure
    return conn.queue(f"aiordma.objects.{number}", kinds)


_PLAIN: dict[str, type[Exception]] = {
    "key": BadKey,
    "range": RangeError,
    "access": aiordma.AccessError,
    "transfer": aiordma.TransferError,
    "message": aiordma.MessageError,
}


def failure_of(error: Exception) -> Failure:
    if isinstance(error, NoSuchKey):
        return Failure("missing", "")
    if isinstance(error, OSError):
        return Failure("store", error.strerror or str(error), error.errno or errno.EIO)
    kind = next((kind for kind in _PLAIN if isinstance(error, _PLAIN[kind])), "store")
    return Failure(kind, str(error), errno.EIO)


def error_of(failure: Failure, request: Request) -> Exception:
    if failure.kind == "missing":
        return NoSuchKey(request.key)
    if failure.kind in _PLAIN:
        return _PLAIN[failure.kind](printable(failure.text))
    kind = Forbidden if failure.errno in (errno.EACCES, errno.EPERM, errno.EROFS) else StoreError
    text = f"the server cannot {request.operation} {request.key!r}: {printable(failure.text)}"
    return kind(failure.errno, text)
