"""The object protocol's messages, and its errors as they are sent.

An operation is a short conversation on a queue, which both sides close when it is over. So
cancelling is only closing. The queues are numbered, and a client takes the lowest free one.
"""

import errno
from typing import Annotated, Any

import msgspec

import aiordma

from .._base.log import printable
from ._errors import BadKey, ChangedError, Exists, Forbidden, NoSuchKey, RangeError, StoreError
from ._store import ObjectInfo

CHANNELS = 128  # operations at once on one connection
MOST_PEEKED = 256 << 10

_Size = Annotated[int, msgspec.Meta(ge=0)]


class Message(msgspec.Struct, array_like=True, tag=str.lower):
    pass


class Request(Message, gc=False):
    """What opens an operation."""

    key: str


class Get(Request):
    offset: _Size
    length: _Size | None
    version: str | None


class Put(Request):
    exclusive: bool


class Copy(Request):
    source: str


class Stat(Request):
    pass


class Delete(Request):
    pass


class Scan(Request):
    """Its `key` is what each key begins with."""

    after: str
    recursive: bool


class Opened(Message):
    """The first answer to a `Get`."""

    size: _Size
    version: str | None


class Window(Message):
    """Memory for the server to fill with the next bytes of a get, or to read for a put."""

    remote: aiordma.RemoteBuffer


class Commit(Message):
    pass


class Done(Message):
    size: _Size = 0


class Info(Message):
    info: ObjectInfo


class Infos(Message):
    """A page of a scan takes several. Its last is empty, and says where to resume, if anywhere."""

    infos: list[ObjectInfo]
    resume: str | None = None


class Failure(Message):
    kind: str
    text: str
    errno: int = 0


class Peek(Message, gc=False):
    """A get that is answered with the bytes themselves, if there are at most `most`."""

    id: int
    get: Get
    most: _Size


class Peeked(Message, gc=False):
    """With no `data`, the client makes an ordinary get, which also reports any failure."""

    id: int
    data: bytearray | None


def peeks(conn: aiordma.Connection) -> aiordma.Queue[Any]:
    return conn.queue("aiordma.objects.peeks", Peek | Peeked)


def channel(conn: aiordma.Connection, number: int) -> aiordma.Queue[Any]:
    requests = Get | Put | Copy | Stat | Delete | Scan
    kinds = requests | Opened | Window | Commit | Done | Info | Infos | Failure
    return conn.queue(f"aiordma.objects.{number}", kinds)


_PLAIN: dict[str, type[Exception]] = {
    "key": BadKey,
    "range": RangeError,
    "access": aiordma.AccessError,
    "transfer": aiordma.TransferError,
    "message": aiordma.MessageError,
}
_BY_ERRNO: dict[int, type[StoreError]] = {
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), Forbidden),
    errno.EEXIST: Exists,
    errno.ESTALE: ChangedError,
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
        return NoSuchKey(request.source if isinstance(request, Copy) else request.key)
    if failure.kind in _PLAIN:
        return _PLAIN[failure.kind](printable(failure.text))
    kind = _BY_ERRNO.get(failure.errno, StoreError)
    operation = type(request).__name__.lower()
    text = f"the server cannot {operation} {request.key!r}: {printable(failure.text)}"
    return kind(failure.errno, text)
