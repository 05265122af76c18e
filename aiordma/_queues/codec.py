"""A queue's type, and the encoder and decoder that hold its items to that."""

from collections.abc import Callable
from typing import Any

import msgspec

from .._base.errors import MessageError, with_cause
from .._base.hooks import NO_HOOKS, Hooks
from .._base.interruptions import raise_if_from_signal
from .._base.log import printable
from .._base.types import is_flat_record, type_name
from .._protocol.frames import MSGPACK, RAW, WITH_ARRAYS, Encoded
from .decoder import Decoder, writable_view
from .encoder import Encoder
from .ties import TieRules

_DEFAULT_TIES = TieRules()


class Codec:
    """Encodes and decodes the items of one queue, whose two flows call it.

    An encoded message may refer to the item's own memory. `decoders` is indexed by a message's
    encoding, and each may raise anything, which `explain` turns into a `MessageError`.
    """

    encode: Callable[[Any], Encoded]
    decoders: tuple[Callable[[Any], Any], ...]

    def __init__(
        self,
        queue_name: str,
        kind: Any,
        same_long_double: bool = True,
        hooks: Hooks = NO_HOOKS,
        ties: TieRules = _DEFAULT_TIES,
    ) -> None:
        self.hooks = hooks
        self.options = hooks, ties
        self._where = f"queue {printable(queue_name)!r} of {type_name(kind)}"
        try:
            self._decoder = Decoder(kind, f"cannot send on {self._where}", hooks, ties)
        except (TypeError, NameError) as error:
            raise TypeError(f"a queue cannot carry {type_name(kind)}: {error}") from None
        self._schema = schema = self._decoder.schema
        self.encoding = RAW if schema.is_raw else MSGPACK
        # An inbox may decode such a message twice, so no code of the program's must see its arrays.
        is_array = getattr(kind, "__module__", "") in ("numpy", "torch") and not hooks.dec_hook
        self.usual_encoding = WITH_ARRAYS if is_array and schema.libraries else self.encoding
        self.wants_views = schema.bytes_class is memoryview
        self.is_for_bytes = schema.bytes_class is not None and not schema.libraries
        self.max_message = ties.max_message
        encoder = Encoder(schema, same_long_double, ties.max_message)
        self.encode = encoder.encode_raw if schema.is_raw else encoder.encode_msgpack

        # `Outflow` encodes such items straight into their frames, if they turn out to be plain.
        self.plain_class = None if schema.is_raw or schema.libraries else kind
        self.is_flat = schema.accepted is kind and is_flat_record(kind)
        self.encode_into: Callable[..., None] = msgspec.msgpack.Encoder().encode_into
        self.takes_any_class = schema.accepted is object and not schema.is_raw
        self.rule = schema.rule

        from_raw: Callable[[Any], Any] = self._decode_raw
        if kind in (bytes, bytes | None, Any, object):
            from_raw = bytes
        elif kind in (memoryview, memoryview | None):
            from_raw = writable_view
        self.decoders = (
            from_raw,
            self._decode_view if self.wants_views else schema.decode,
            self._decoder.decode_with_arrays,
            _lost,
        )

    def decode(self, encoding: int, payload: Any) -> Any:
        """As the queue's `Inflow` does."""
        try:
            return self.decoders[encoding](payload)
        except Exception as error:
            raise_if_from_signal(error)
            raise self.explain(error) from None

    def decode_around(self, body: bytearray, given: dict[int, Callable[[], Any]]) -> Any:
        try:
            return self._decoder.decode_around(body, given)
        except Exception as error:
            raise_if_from_signal(error)
            raise self.explain(error) from None

    def _decode_raw(self, payload: Any) -> Any:
        """The peer's type is plain bytes. They are read as if it had sent them in msgpack."""
        return self.decoders[MSGPACK](msgspec.msgpack.encode(memoryview(payload)))

    def _decode_view(self, payload: Any) -> Any:
        item = self._schema.decode(payload)
        return writable_view(item) if type(item) is memoryview else item

    def explain(self, error: Exception) -> MessageError:
        cause = "it needs too much memory" if isinstance(error, MemoryError) else str(error)
        return with_cause(MessageError, f"a message does not fit {self._where}", printable(cause))


def _lost(payload: object) -> None:
    raise ValueError("it is lost, since the memory that `recv` was filling with it was freed")
