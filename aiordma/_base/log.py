"""Logging through structlog, and making outside text safe to show."""

import inspect
import sys
from contextlib import suppress
from typing import Any, Literal

Level = Literal["debug", "info", "warning", "error"]


def log(level: Level, event: str, **fields: Any) -> None:
    """Log through the program's structlog set-up; without one, warnings and up go to stderr.

    It never raises, since a full disk or a faulty processor must not harm a connection.
    """
    with suppress(Exception):
        _log(level, event, fields)


def _log(level: Level, event: str, fields: dict[str, Any]) -> None:
    quiet = level in ("debug", "info")
    if quiet and "structlog" not in sys.modules:
        return
    import structlog

    if structlog.is_configured():
        # An async logger's methods would only make coroutines, so take its blocking twin.
        is_async = inspect.iscoroutinefunction(
            getattr(structlog.get_config()["wrapper_class"], level, None)
        )
        wrapper = structlog.stdlib.BoundLogger if is_async else None
        logger = structlog.wrap_logger(None, wrapper_class=wrapper, logger_factory_args=["aiordma"])
    elif quiet:
        return
    else:
        logger = structlog.wrap_logger(
            structlog.PrintLogger(sys.stderr),
            processors=[
                structlog.processors.add_log_level,
                structlog.dev.ConsoleRenderer(
                    colors=False, exception_formatter=structlog.dev.plain_traceback
                ),
            ],
        )
        event = f"aiordma: {event}"
    getattr(logger, level)(event, **fields)


def printable(text: str, limit: int = 2000) -> str:
    """Escape control characters, so that a peer's words cannot forge lines or drive a terminal."""
    if not (shown := text[:limit]).isprintable():
        shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)
    return shown + "…" if len(text) > limit else shown


def size_text(nbytes: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.4g} {unit}"
    return f"{nbytes} B"


def address_text(address: tuple[str, int]) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
