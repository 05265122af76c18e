"""The handshake's messages, their framing, and the proof of the secret."""

import hashlib
import hmac
import struct
from typing import Annotated, Literal, TypeVar

import msgspec

from .._base.errors import ProtocolError, VersionError
from .._base.log import printable

VERSION = 6  # of all that goes over the wire, the add-ons' messages too; raise it with any change
MAGIC = b"aiordma\n"  # ends a line, so that a line-based server answers at once
PREAMBLE = MAGIC + struct.pack("<H", VERSION)
ASTRAY = "a further socket reached another server"  # the reason of a `No` to an `Attach`
MAX_RECORD = 16384

_LENGTH = struct.Struct("<I")

Scope = Literal["transport", "connection", "secret", "later"]
Token = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
Limit = Annotated[int, msgspec.Meta(ge=1, lt=1 << 62)]


class Record(msgspec.Struct, tag=str.lower, frozen=True):
    """A message of the handshake."""


class Hello(Record, frozen=True):
    """Each side's first record. Both nonces go into `Keys`."""

    nonce: Token
    initiator: bool
    has_secret: bool


class Attach(Record, frozen=True):
    """In place of `Hello`: this socket is a further one of a TCP connection."""

    connection: Annotated[str, msgspec.Meta(max_length=32)]
    number: Annotated[int, msgspec.Meta(ge=0)]
    token: Token


class Proof(Record, frozen=True):
    """Shows that the sender knows the secret, without revealing it."""

    digest: Token


class Terms(Record, frozen=True):
    """The transports that one side allows, and its limits. The smaller of each limit holds."""

    transports: Annotated[list[str], msgspec.Meta(max_length=16)]
    queue_bytes: Limit
    max_message: Limit
    max_queues: Limit
    long_double: int  # the binary digits in a C `long double`
    service: str  # the kind that a server runs on every connection, if it is one of ours
    share: Limit = 1 << 61  # the credit that the peer starts with; only a listener limits it


class Ready(Record, frozen=True):
    """This side has finished the current step."""


class No(Record, frozen=True):
    """In place of any record: the end of the attempt at a transport, or of the handshake."""

    reason: str
    scope: Scope


R = TypeVar("R", bound=Record)


def encode(record: Record) -> bytes:
    body = msgspec.msgpack.encode(record)
    return _LENGTH.pack(len(body)) + body


def decode(body: bytes, expected: type[R]) -> R | No:
    """Read the expected kind of record, which may be a union."""
    try:
        record: R | No = msgspec.msgpack.decode(body, type=expected | No)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"a malformed handshake: {printable(str(error))}") from None
    return record


class RecordReader:
    """Collects a stream's bytes, and gives out the records after the preamble."""

    def __init__(self) -> None:
        self.unread = bytearray()
        self.lacks = 1  # after `next` gave None: at least this many more bytes are of the record
        self._greeted = False

    def next(self) -> bytes | None:
        """The next record's body, or None if more bytes are needed."""
        if not self._greeted and not self._read_preamble():
            self.lacks = len(PREAMBLE) + _LENGTH.size - len(self.unread)
            return None
        if len(self.unread) < _LENGTH.size:
            self.lacks = _LENGTH.size - len(self.unread)
            return None
        (length,) = _LENGTH.unpack_from(self.unread)
        if length > MAX_RECORD:
            raise ProtocolError(f"a handshake record of {length} bytes is over {MAX_RECORD}")
        end = _LENGTH.size + length
        if len(self.unread) < end:
            self.lacks = end - len(self.unread)
            return None
        body = bytes(self.unread[_LENGTH.size : end])
        del self.unread[:end]
        return body

    def _read_preamble(self) -> bool:
        if not MAGIC.startswith(self.unread[: len(MAGIC)]):
            sample = bytes(self.unread[:32])
            raise ProtocolError(f"the other end is not aiordma: it began with {sample!r}")
        if len(self.unread) < len(PREAMBLE):
            return False
        version = int.from_bytes(self.unread[len(MAGIC) : len(PREAMBLE)], "little")
        if version != VERSION:
            raise VersionError(
                f"the peer speaks aiordma protocol version {version} and this side version "
                f"{VERSION}; upgrade both to the same release"
            )
        del self.unread[: len(PREAMBLE)]
        self._greeted = True
        return True


class Keys:
    """Values that both sides derive from the secret and from both nonces, so none is replayable."""

    def __init__(self, secret: bytes | None, initiator: bytes, acceptor: bytes) -> None:
        self._key = hmac.digest(secret or b"", PREAMBLE + initiator + acceptor, "sha256")
        self.connection_id = hashlib.sha256(initiator + acceptor).hexdigest()[:32]

    def token(self, purpose: str) -> bytes:
        return hmac.digest(self._key, purpose.encode(), "sha256")
