from collections.abc import Callable, Sized
from typing import Any

from typing_extensions import Buffer

from .._base.guard import Guard
from .._base.raw import Memory
from .frames import Encoded

EMPTY: object

class Gate:
    clear: bool
    messages_sent: int
    bytes_sent: int
    messages_received: int
    bytes_received: int
    def __init__(
        self,
        guard: Guard,
        try_send: Callable[..., int],
        retract: Callable[[], None],
        largest_joined: int,
        largest: int,
    ) -> None: ...
    def turn_is_over(self) -> bool: ...
    def new_turn(self) -> None: ...

class Flow:
    id: int
    encoding: int
    encode: Callable[[Any], Encoded]
    plain_class: Any
    encode_into: Callable[[Any, bytearray, int], None]
    capacity: int
    unobstructed: bool
    peer_opened: bool
    unacknowledged: int
    unacknowledged_cost: int
    messages_sent: int
    bytes_sent: int
    decoders: tuple[Callable[[Any], Any], ...]
    explain: Callable[[Exception], Exception]
    parked: Sized
    wake: Callable[[], object]
    report: Callable[[], None]
    discarding: bool
    peer_finished: bool
    peer_blocked: bool
    assembling: bool
    wants_views: bool
    report_every: int
    taken: int
    unread: int
    unread_bytes: int
    messages_received: int
    bytes_received: int
    def __init__(self, gate: Gate, window: int, max_message: int) -> None: ...
    def has_credit(self, size: int) -> bool: ...
    def charge(self, count: int, size: int) -> None: ...
    def credit(self, count: int, cost: int) -> None: ...
    def offer(self, item: Any) -> Encoded | None: ...
    def send_if_easy(self, message: Encoded) -> bool: ...
    def send_easy_pieces(self, offset: int, view: memoryview, start: int, step: int) -> int: ...
    def pack(self, messages: list[Encoded], start: int, room: int) -> tuple[bytes, int, int]: ...
    def admit(self, size: int, encoding: int) -> int: ...
    def deliver(self, encoding: int, payload: Buffer) -> None: ...
    def take(self, fairly: bool) -> Any: ...
    def collect_credit(self) -> tuple[int, int]: ...
    def discard(self) -> None: ...

class Parser:
    def __init__(
        self,
        flows: dict[int, Flow],
        locate: Callable[[int, int, int, int], memoryview | None],
        handle: Callable[[int, int, int, int, bytes], None],
    ) -> None: ...
    def feed(self, data: Buffer) -> None: ...
    def window(self, least: int) -> Memory | None: ...
    def advance(self, filled: int) -> None: ...
    def skip(self, kind: int, id: int) -> None: ...
    def stop(self) -> None: ...
