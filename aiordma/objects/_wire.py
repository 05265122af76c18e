"""The object server's RPC methods, and its errors as they are sent.

Each call takes a batch of requests, and gives an outcome for each, which may be a `Failure`.

Short data travels in the call. For more, the client exposes its memory and sends the descriptor.
An object that moves in parts is held open by OPEN or CREATE, under a handle that the client picks.
The calls that follow are its *steps*: READ or APPEND for each part, and CLOSE to give up early. The
last part closes it too, and commits a put.
"""

import errno
from typing import Annotated, Any

import msgspec

import aiordma
from aiordma import rpc

from .._base.log import printable
from ._errors import BadKey, ChangedError, Exists, Forbidden, NoSuchKey, RangeError, StoreError

SHORT_GET = 256 << 10
SHORT_PUT = 64 << 10  # less, since the server holds these while they wait for its disk
OVERHEAD = 4096  # the most bytes of a request or reply beside its data

_Size = Annotated[int, msgspec.Meta(ge=0)]
Method = rpc.Method[list[Any], list[Any]]


class ObjectInfo(msgspec.Struct, frozen=True):
    """What `stat` or `scan` says of an object.

    Attributes:
        key: Its name.
        size: In bytes.
        modified: When it was stored, in seconds since the epoch.
        version: Text that changes whenever the object does. None for what is listed but is no
            object.
    """

    key: str
    size: int
    modified: float
    version: str | None = None


class Request(msgspec.Struct, array_like=True, gc=False):
    key: str


class Get(Request):
    """The bytes go to `remote`, or else come back if they fit `room`. If not, none move."""

    offset: _Size
    length: _Size | None
    version: str | None
    room: Annotated[int, msgspec.Meta(ge=0, le=SHORT_GET)] = 0
    remote: aiordma.RemoteBuffer | None = None


class Read(Get):
    handle: int = 0
    is_last: bool = False


class Put(Request):
    """With `as_file`, even a `MemoryStore` refuses a key that clashes with another's folder."""

    exclusive: bool
    as_file: bool
    data: memoryview | None = None
    remote: aiordma.RemoteBuffer | None = None


class Append(Put):
    handle: int = 0
    is_last: bool = False


class Close(Request):
    handle: int


class Copy(Put):
    source: str = ""


class Scan(Request):
    """`key` is the prefix, and `room` is in bytes. `after` and `began` are from the page before."""

    recursive: bool
    strict: bool
    keys_only: bool
    room: _Size
    after: str = ""
    began: int | None = None


class Outcome(msgspec.Struct, array_like=True, gc=False):
    pass


class Failure(Outcome, tag=0):
    kind: str
    text: str
    errno: int = 0


# Why a scan leaves out a pipe, a name that no key can have, or a link that is not followed.
NO_OBJECT = errno.EINVAL, errno.EXDEV, errno.ELOOP


def graver(first: Failure | None, second: Failure | None) -> Failure | None:
    """Which of two omissions to report. One that may hide objects must not go unreported."""
    return min(filter(None, (first, second)), key=lambda f: f.errno in NO_OBJECT, default=None)


class Got(Outcome, tag=1):
    size: _Size
    data: memoryview | None = None


class Info(Outcome, tag=2):
    info: ObjectInfo


class Opened(Outcome, tag=3):
    size: _Size
    version: str | None


class Page(Outcome, tag=4):
    """`began` is None on the last. `left_out` is one thing that could not be listed."""

    entries: list[str | ObjectInfo]
    began: int | None
    left_out: Failure | None


def _method(name: str, request: Any, outcome: Any, *, is_step: bool = False) -> Method:
    method: Method = rpc.Method(f"aiordma.objects.{name}", list[request], list[outcome | Failure])
    method._request.inline_bytes = method._reply.inline_bytes = SHORT_GET + OVERHEAD
    method._is_step = is_step
    return method


GET = _method("get", Get, Got)
PUT = _method("put", Put, None)
COPY = _method("copy", Copy, None)
STAT = _method("stat", Request, Info)
DELETE = _method("delete", Request, None)
SCAN = _method("scan", Scan, Page)
OPEN = _method("open", Read, Opened)
READ = _method("read", Read, Got, is_step=True)
CREATE = _method("create", Append, None)
APPEND = _method("append", Append, None, is_step=True)
CLOSE = _method("close", Close, None, is_step=True)

_OPERATIONS = {OPEN: "get", READ: "get", CREATE: "put", APPEND: "put", SCAN: "list"}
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
        return Failure("missing", error.args[0])
    if isinstance(error, OSError):
        return Failure("store", error.strerror or str(error), error.errno or errno.EIO)
    kind = next((kind for kind in _PLAIN if isinstance(error, _PLAIN[kind])), "store")
    return Failure(kind, str(error), errno.EIO)


def error_of(failure: Failure, method: Method, key: str) -> Exception:
    if failure.kind == "missing":
        return NoSuchKey(failure.text)
    if failure.kind in _PLAIN:
        return _PLAIN[failure.kind](printable(failure.text))
    operation = _OPERATIONS.get(method) or method.name.rpartition(".")[2]
    text = f"the server cannot {operation} {key!r}: {printable(failure.text)}"
    return _BY_ERRNO.get(failure.errno, StoreError)(failure.errno, text)
