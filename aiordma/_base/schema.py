"""The msgpack form of an item, which queues and RPC share.

msgpack carries everything but arrays, tensors and `RemoteBuffer`s. Each of those is handed to a
`Collector`, which sends it separately, and leaves an extension value in its place.
"""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from .errors import MessageError, with_cause
from .interruptions import raise_if_from_signal
from .raw import check_views, is_array, is_tensor
from .refusals import explain_refusal
from .types import (
    NumpyScalar,
    accepted_classes,
    array_libraries,
    check_custom,
    plain_scalar,
    type_name,
)


class GiveUp(Exception):
    """A `Collector` stops the encoding, for a reason that its owner knows."""


class Schema:
    """A message type, with a decoder that checks every field.

    Args:
        failure: How an error about encoding an item begins.
        ext_hook: Gives the value that an extension stands for.

    Raises:
        TypeError, NameError: no message can have this type.
    """

    def __init__(self, kind: Any, failure: str, ext_hook: Callable[[int, memoryview], Any]) -> None:
        decoder = msgspec.msgpack.Decoder(kind, ext_hook=ext_hook, dec_hook=check_custom)
        self.kind = kind
        self.decode: Callable[[Any], Any] = decoder.decode
        self.libraries = array_libraries(kind)
        self.accepted = accepted_classes(kind)
        self.is_raw = kind in (bytes, memoryview)
        self._failure = failure

    def refusal(self, cause: str) -> MessageError:
        return with_cause(MessageError, self._failure, cause)


class Collector(Protocol):
    def add(self, thing: Any) -> msgspec.msgpack.Ext:
        """Take a value that msgpack has no form for, or raise TypeError."""


C = TypeVar("C", bound=Collector)


class Encoder(Generic[C]):
    """Encodes items, in one thread at a time. Its errors name the place of the value at fault."""

    def __init__(self, new_collector: Callable[[], C]) -> None:
        self._new_collector = new_collector
        self._encode_plain = msgspec.msgpack.Encoder().encode
        self._encode = msgspec.msgpack.Encoder(enc_hook=self._encode_other).encode
        self._current: tuple[C, Any, type] | None = None

    def encode(self, item: Any, schema: Schema) -> tuple[bytes, C | None]:
        """The body, and a new collector if the item may have needed one."""
        if not isinstance(item, schema.accepted):
            raise schema.refusal(f"expected {type_name(schema.kind)}, got {type(item).__name__}")
        outer = self._current  # encoding can run the program's code, which may send too
        try:
            if check_views(item):
                return self._encode_plain(item), None
            collector = self._new_collector()
            self._current = collector, schema.kind, type(item)
            return self._encode(item), collector
        except (GiveUp, MemoryError):
            raise
        except Exception as error:  # any at all, since encoding can run the program's code
            raise_if_from_signal(error)
            raise schema.refusal(explain_refusal(error, item)) from None
        finally:
            self._current = outer

    def _encode_other(self, thing: Any) -> Any:
        assert self._current is not None
        try:
            if is_array(thing) or is_tensor(thing) or not isinstance(thing, NumpyScalar):
                return self._current[0].add(thing)
            return plain_scalar(thing, *self._current[1:])
        except Exception as error:
            vars(error)["culprit"] = id(thing)
            raise
