"""A message's type, and what follows from it for encoding and decoding."""

from collections.abc import Callable
from typing import Any

import msgspec

from .array_types import has_own_meaning
from .dropped_fields import rule_for
from .errors import MessageError, with_cause
from .hooks import NO_HOOKS, Hooks
from .raw import is_array, is_tensor
from .types import (
    NumpyScalar,
    accepted_classes,
    bytes_class_of,
    check_custom,
    needs_of,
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
