"""The msgpack form of an item.

msgpack carries everything but arrays, tensors and `RemoteBuffer`s. Each of those is handed to a
`Collector`, which sends it separately, and leaves an extension value in its place. A value of any
other class goes to the program's `enc_hook`, and what that returns is encoded instead.
"""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from .array_types import has_own_meaning
from .dropped_fields import rule_for
from .errors import MessageError, with_cause
from .hooks import NO_HOOKS, Hooks, ItemMemory
from .interruptions import raise_if_from_signal
from .raw import is_array, is_tensor
from .refusals import explain_refusal
from .survey import Survey, TooLarge, is_plain
from .types import (
    NumpyScalar,
    accepted_classes,
    bytes_class_of,
    check_custom,
    needs_of,
    plain_scalar,
    travels_separately,
    type_name,
)


class Schema:
    """A message type, with a decoder that checks every field.

    Args:
        failure: How an error about encoding an item begins.
        ext_hook: Gives the value that an extension stands for.

    Raises:
        TypeError, NameError: no message can have this type.
    """

    def __init__(
        self,
        kind: Any,
        failure: str,
        ext_hook: Callable[[int, memoryview], Any],
        hooks: Hooks = NO_HOOKS,
    ) -> None:
        dec_hook = hooks.decode if hooks else check_custom
        from .stand_ins import make_real, stand_in_for  # here, to keep `import aiordma` quick

        stand_in = stand_in_for(kind)
        decode = msgspec.msgpack.Decoder(
            stand_in or kind, ext_hook=ext_hook, dec_hook=dec_hook
        ).decode
        self.kind = kind
        self.hooks = hooks
        self.decode: Callable[[Any], Any] = (
            decode if stand_in is None else lambda body: make_real(decode(body))
        )
        self.rule = rule_for(kind)
        self.libraries, self._own_classes = needs_of(kind)
        if self._own_classes and not hooks:
            name = min(map(type_name, self._own_classes))
            raise TypeError(
                f"{name} is not a Struct, dataclass, array or tensor, "
                "so it needs an enc_hook and a dec_hook"
            )
        self.accepted = accepted_classes(kind, self._own_classes)
        self.is_raw = kind in (bytes, memoryview)
        self.bytes_class = bytes_class_of(kind)
        self._failure = failure

    def refusal(self, cause: str) -> MessageError:
        return with_cause(MessageError, self._failure, cause)

    def is_for_hook(self, thing: Any) -> bool:
        """A subclass of an array or tensor is, if the type names it or it is more than values."""
        if not self._own_classes.isdisjoint(type(thing).__mro__):
            return True
        if is_array(thing) or is_tensor(thing):
            return has_own_meaning(thing)
        return not (travels_separately(thing) or isinstance(thing, NumpyScalar))


class Collector(Protocol):
    def add(self, thing: Any) -> msgspec.msgpack.Ext:
        """Take a value that msgpack has no form for, or raise TypeError."""

    def unshare(self, item_memory: ItemMemory) -> None:
        """Copy what a hook could still change, of all that was added since the last call.

        Memory that is added again afterwards may have other contents.
        """


C = TypeVar("C", bound=Collector)


class _Hooked(ItemMemory):
    """An item that is being encoded for a schema with an `enc_hook`."""

    hook_has_run = False
    survey: Survey


class Encoder(Generic[C]):
    """Encodes items, in one thread at a time. Its errors name the place of the value at fault.

    Args:
        limit: For an item that is sure to be larger, `encode` raises `TooLarge` before it copies.
    """

    def __init__(self, new_collector: Callable[[], C], limit: int = 1 << 62) -> None:
        self._new_collector = new_collector
        self._limit = limit
        self._encode_plain = msgspec.msgpack.Encoder().encode
        self._encode = msgspec.msgpack.Encoder(enc_hook=self._encode_other).encode
        self._current: tuple[C, Schema, type] | None = None
        self._hooked: _Hooked | None = None

    def encode(self, item: Any, schema: Schema) -> tuple[bytes, C | None]:
        """The body, and a new collector if the item may have needed one."""
        if not isinstance(item, schema.accepted):
            raise schema.refusal(f"expected {type_name(schema.kind)}, got {type(item).__name__}")
        outer = self._current, self._hooked  # the program's code may run, and send too
        try:
            if is_plain(item, schema.rule, self._limit):
                return self._encode_plain(item), None
            survey = Survey(self._limit)
            prepared = survey.prepare(item, schema.rule)
            collector = self._new_collector()
            self._current, self._hooked = (collector, schema, type(item)), None
            if schema.hooks.enc_hook is not None:
                self._hooked = _Hooked(item)
                self._hooked.survey = survey
            body = self._encode(prepared)
            if self._hooked is not None and self._hooked.hook_has_run:
                collector.unshare(self._hooked)
            return body, collector
        except (TooLarge, MemoryError):
            raise
        except Exception as error:  # any at all, since encoding can run the program's code
            raise_if_from_signal(error)
            raise schema.refusal(explain_refusal(error, item)) from None
        finally:
            self._current, self._hooked = outer

    def _encode_other(self, thing: Any) -> Any:
        assert self._current is not None
        collector, schema, item_class = self._current
        try:
            if self._hooked is not None and schema.is_for_hook(thing):
                collector.unshare(self._hooked)  # the hook may refill what it returned before
                self._hooked.hook_has_run = True
                return self._hooked.survey.prepare(schema.hooks.encode(thing))
            if is_array(thing) or is_tensor(thing) or not isinstance(thing, NumpyScalar):
                return collector.add(thing)
            return plain_scalar(thing, schema.kind, item_class)
        except Exception as error:
            vars(error)["culprit"] = id(thing)
            raise
