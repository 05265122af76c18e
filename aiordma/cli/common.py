"""What the commands share: settings, the event loop and errors."""

import asyncio
import importlib
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import click

import aiordma

from .._base.address import is_loopback, parse_address

T = TypeVar("T")

transport_option = click.option(
    "--transport",
    "-t",
    metavar="NAMES",
    help="The transports to allow, such as 'verbs' or 'shm,tcp'.",
)


def load_config(**overrides: Any) -> aiordma.Config:
    try:
        return aiordma.Config(**{k: v for k, v in overrides.items() if v is not None})
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def where(address: str, port: int) -> str:
    """How to tell the user where a listener is."""
    local = is_loopback(parse_address(address)[0])
    return f"port {port}, for this host only (0.0.0.0 lets others in)" if local else f"port {port}"


def _loop_factory() -> Callable[[], asyncio.AbstractEventLoop] | None:
    try:
        return importlib.import_module("uvloop").new_event_loop  # type: ignore[no-any-return]
    except ImportError:
        return None


def loop_name() -> str:
    return "uvloop" if _loop_factory() else "asyncio"


def run(main: Coroutine[Any, Any, T]) -> T:
    """Run on uvloop where it is installed, and show expected failures without a traceback."""
    try:
        with asyncio.Runner(loop_factory=_loop_factory()) as runner:
            return runner.run(main)
    except (aiordma.Error, OSError, ValueError) as error:
        raise click.ClickException(getattr(error, "strerror", None) or str(error)) from None
