"""`RemoteBuffer`, the descriptor of memory that a peer has exposed, and its text form."""

import re

from .._base.errors import AccessError

_TEXT = re.compile(
    r"aiordma1\.([0-9a-f]{32})\.([0-9]{1,19})\.([0-9a-f]{32})\.([0-9]{1,19})\.([0-9]{1,19})"
)


class RemoteBuffer:
    """The descriptor of a range of a peer's memory. Get one from `Grant.remote` or `parse`.

    It travels in any message, or as the text that `str` gives. It holds no address or key, only an
    unguessable name that is good on one connection. It has a `len`, and its slices stop at the end
    as a `memoryview`'s do.
    """

    __slots__ = ("_connection_id", "_length", "_offset", "_secret", "_serial")

    def __init__(
        self, connection_id: str, serial: int, secret: bytes, offset: int, length: int
    ) -> None:
        self._connection_id = connection_id
        self._serial = serial
        self._secret = secret
        self._offset = offset
        self._length = length

    @property
    def connection_id(self) -> str:
        """The `Connection.id` of the only connection on which it works."""
        return self._connection_id

    @classmethod
    def parse(cls, text: str) -> "RemoteBuffer":
        """Read the text that `str` gave. It raises `AccessError` for anything else."""
        match = _TEXT.fullmatch(text.strip()) if isinstance(text, str) else None
        if match is None:
            newer = isinstance(text, str) and re.match(r"\s*aiordma(?!1\.)[0-9]+\.", text)
            cause = "of a version that this release cannot read" if newer else "malformed"
            raise AccessError(f"the descriptor is {cause}; expected the text of str(grant.remote)")
        serial, offset, length = int(match[2]), int(match[4]), int(match[5])
        if offset + length >= 1 << 63:
            raise AccessError("the descriptor is malformed: its range ends past 2**63")
        return cls(match[1], serial, bytes.fromhex(match[3]), offset, length)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, key: slice) -> "RemoteBuffer":
        if not isinstance(key, slice):
            raise TypeError("a RemoteBuffer takes slices, such as remote[0:4096]")
        start, stop, step = key.indices(self._length)
        if step != 1:
            raise ValueError("a slice of a RemoteBuffer cannot have a step")
        offset, length = self._offset + start, max(0, stop - start)
        return RemoteBuffer(self._connection_id, self._serial, self._secret, offset, length)

    def __str__(self) -> str:
        name = f"{self._connection_id}.{self._serial}.{self._secret.hex()}"
        return f"aiordma1.{name}.{self._offset}.{self._length}"

    def __repr__(self) -> str:
        return f"<aiordma.RemoteBuffer of {self._length} bytes at offset {self._offset}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteBuffer) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))
