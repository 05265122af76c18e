"""Keeping trio's `KeyboardInterrupt` out of the library, and only out of the library.

trio raises it between any two statements of a function, unless the function's code is marked.
Then it waits for the main task's next `await`. Marks cost nothing at run time, and pass on to what
a function calls. They need trio 0.28; with an older one, Ctrl-C is an interruption like any other.
"""

import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_unprotected: set[CodeType] = set()
_marked_modules: set[str] = set()
_modules_seen = 0


def unprotected(function: F) -> F:
    """Decorate a function through which the library runs the program's code, which may not end."""
    if function.__code__ not in _unprotected:
        _unprotected.add(function.__code__)
        if (trio := sys.modules.get("trio")) is not None:
            trio.lowlevel.disable_ki_protection(function)
    return function


def protect_from_ctrl_c() -> None:
    """Mark every function of the aiordma modules that have been imported since the last call."""
    global _modules_seen
    if _modules_seen == len(sys.modules):
        return
    _modules_seen, lowlevel = len(sys.modules), sys.modules["trio"].lowlevel
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] == "aiordma" and name not in _marked_modules:
            _marked_modules.add(name)
            for code in _code_in(module, name):
                is_open = code in _unprotected
                mark = lowlevel.disable_ki_protection if is_open else lowlevel.enable_ki_protection
                mark(SimpleNamespace(__code__=code))


def _code_in(namespace: object, module: str) -> Iterator[CodeType]:
    for member in list(vars(namespace).values()):
        if isinstance(member, type) and member.__module__ == module:
            yield from _code_in(member, module)
        elif callable(member) and not isinstance(member, type):
            function = getattr(member, "__wrapped__", member)
            if isinstance(function, FunctionType) and function.__module__ == module:
                yield from _with_nested(function.__code__)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
