"""Making the blocking twin of an async call."""

from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any, Protocol, TypeVar, cast, overload

from ._call import CANCEL, Call
from ._gate import Gate

T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)
F = TypeVar("F", bound=Callable[..., Any])


def twin(
    mode: int = CANCEL,
    *,
    of: str | None = None,
    gives: Callable[[Gate, Any], Any] | None = None,
    **options: Any,
) -> Callable[[F], F]:
    """Give a method that is only declared its body: the same call of `self._inner`, blocking.

    Args:
        mode, options: As for `Call`.
        of: The async method's name, if it has another.
        gives: Makes the twin of what that returns.
    """

    def decorate(declared: F) -> F:
        name = of or declared.__name__

        @wraps(declared)
        def method(self: Any, *arguments: Any, timeout: Any = None, **keywords: Any) -> Any:
            declared(self, *arguments, **keywords)  # so that wrong arguments are refused here
            call = partial(getattr(self._inner, name), *arguments, **keywords)
            then = None if gives is None else partial(gives, self._gate)
            return Call(self._gate, call, timeout, mode, then=then, **options).result

        return cast(F, method)

    return decorate


class Outcome(Protocol[T_co]):
    @property
    def result(self) -> T_co: ...


@overload
def on_loop(
    gate: Gate,
    function: Callable[..., Awaitable[U]],
    timeout: float | None = None,
    mode: int = CANCEL,
    *,
    then: Callable[[U], T],
) -> Outcome[T]: ...
@overload
def on_loop(
    gate: Gate,
    function: Callable[..., Awaitable[T]],
    timeout: float | None = None,
    mode: int = CANCEL,
    *,
    leftovers: list[Any] | None = None,
    uses_memory: bool = False,
    passes_timeout: bool = False,
) -> Outcome[T]: ...
@overload
def on_loop(
    gate: Gate, function: Callable[[], T], *, mode: int = CANCEL, uses_memory: bool = False
) -> Outcome[T]: ...
def on_loop(*arguments: Any, **options: Any) -> Any:
    """A `Call` whose result has a type, for a twin that does more than pass its arguments on."""
    return Call(*arguments, **options)
