"""The blocking twins of `weights.Publisher` and `weights.Subscriber`."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

import aiordma
from aiordma import weights

from ._call import ALL_OR_NOTHING
from ._entered import Entered, Items
from ._thread import loop_thread
from ._twin import on_loop, twin

if TYPE_CHECKING:
    import torch

State: TypeAlias = "Mapping[str, Any] | torch.nn.Module"


class Publisher(Entered):
    """As `weights.Publisher`. Use it in a `with`. It serves while the program trains."""

    _inner: weights.Publisher

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int | None = None,
        *,
        config: aiordma.Config | None = None,
    ) -> None:
        self._gate, self._inner = loop_thread(), weights.Publisher(host, port, config=config)

    @property
    def port(self) -> int:
        return self._inner.port

    @property
    def subscribers(self) -> list[weights.Replica]:
        return self._inner.subscribers

    def publish(
        self,
        state: State,
        version: int,
        *,
        dtype: Any = None,
        timeout: float | None = None,
    ) -> None:
        publish = partial(self._inner._publish, self._inner._Source(state), version, dtype)
        return on_loop(self._gate, publish, timeout, ALL_OR_NOTHING, uses_memory=True).result


class Parts(Items[tuple[str, Any]]):
    """As `Parts` in `aiordma.weights`. Get one from `Subscriber.tensors`."""

    @property
    def version(self) -> int:
        version: int = self._entered().version
        return version


class Subscriber(Entered):
    """As `weights.Subscriber`. Use it in a `with`."""

    _inner: weights.Subscriber

    def __init__(
        self,
        addresses: str | Iterable[str],
        *,
        relay: bool | str = True,
        config: aiordma.Config | None = None,
    ) -> None:
        self._inner = weights.Subscriber(addresses, relay=relay, config=config)
        self._gate = loop_thread()

    @property
    def version(self) -> int | None:
        return self._inner.version

    @overload
    def update(
        self,
        state: State,
        *,
        version: int | None = None,
        wait: Literal[True] = True,
        timeout: float | None = None,
    ) -> int: ...
    @overload
    def update(
        self, state: State, *, version: int | None = None, wait: bool, timeout: float | None = None
    ) -> int | None: ...
    def update(
        self,
        state: State,
        *,
        version: int | None = None,
        wait: bool = True,
        timeout: float | None = None,
    ) -> int | None:
        """`timeout` bounds the wait for the first byte, and `state` is then untouched.

        After that, only a stall longer than both it and `peer_timeout` ends the call. After such a
        stall or Ctrl-C, `.version` says whether `state` is still whole.
        """
        given = [state]
        del state
        update = partial(self._inner._update, self._inner._destination(given), version, wait)
        return on_loop(
            self._gate, update, timeout, ALL_OR_NOTHING, uses_memory=True, passes_timeout=True
        ).result

    @twin(ALL_OR_NOTHING, uses_memory=True)
    def fetch(
        self,
        like: Mapping[str, Any] | None = None,
        *,
        version: int | None = None,
        timeout: float | None = None,
    ) -> tuple[int, dict[str, Any]]:
        """As `weights.Subscriber.fetch`."""

    def tensors(self, *, version: int | None = None, timeout: float | None = None) -> Parts:
        """`timeout` is as in `update`: it bounds the wait for a version, and then any stall."""
        return Parts(self._gate, partial(self._inner._tensors, version, timeout))
