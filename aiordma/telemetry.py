"""Prometheus metrics and OpenTelemetry spans. Until one is asked for, calls do no work for it.

For a whole program, see docs/how-to/telemetry.md.
"""

import bisect
import importlib
import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import anyio

import aiordma

from ._loop import is_cancellation
from .rpc import RemoteError, Unavailable, context
from .rpc._observe import Side, observers

__all__ = ["Collector", "Tracing"]

_BUCKETS = [float(f"{digit}e{power}") for power in range(-5, 2) for digit in (1, 2.5, 5)]
_TOTALS = {
    "connections_opened": "Connections made or accepted.",
    "messages_sent": "Messages sent on queues.",
    "messages_received": "Messages received on queues.",
    "bytes_sent": "Bytes of messages sent.",
    "bytes_received": "Bytes of messages received.",
    "bytes_written": "Bytes written to peers' memory.",
    "bytes_read": "Bytes read from peers' memory.",
    "bytes_written_by_peer": "Bytes that peers have written to this process's memory.",
    "bytes_read_by_peer": "Bytes that peers have read from this process's memory.",
}
_CAUSES = {
    RemoteError: "remote",
    Unavailable: "unavailable",
    TimeoutError: "timeout",
    aiordma.MessageError: "message",
    aiordma.Error: "connection",
}


def _require(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(f"this needs {package}: pip install 'aiordma[telemetry]'") from None


def _cause_of(error: BaseException) -> str:
    """One of a few fixed words, since a peer chooses `RemoteError.kind`."""
    if is_cancellation(error):
        return "cancelled"
    return next((word for kind, word in _CAUSES.items() if isinstance(error, kind)), "other")


def _attributes(side: Side, method: str, conn: aiordma.Connection | None) -> dict[str, str | int]:
    """By OpenTelemetry's stable RPC conventions, with the older `rpc.system` as well."""
    attributes: dict[str, str | int] = {
        "rpc.system": "aiordma",
        "rpc.system.name": "aiordma",
        "rpc.method": method,
    }
    if conn is not None:
        attributes["network.peer.address"], attributes["network.peer.port"] = conn.peer_address
        attributes["aiordma.transport"] = conn.transport
        host, port = conn.peer_address if side == "client" else conn.local_address
        if host:  # an upgraded stream may have no address
            attributes["server.address"], attributes["server.port"] = host, port
    return attributes


class _Observer:
    def __init__(self, observe: Any) -> None:
        self._observe = observe
        observers.append(observe)

    def close(self) -> None:
        """Stop watching calls. Leaving a `with` block does too."""
        with suppress(ValueError):
            observers.remove(self._observe)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Series:
    def __init__(self) -> None:
        self.running = 0
        self.seconds = 0.0
        self.buckets = [0] * (len(_BUCKETS) + 1)
        self.errors = Counter[str]()


class Collector(_Observer):
    """The whole process, for prometheus_client: ``REGISTRY.register(Collector())``.

    Connections count from the start of the process, and calls from when this is made until its
    `close()`. Each metric's name begins with ``aiordma_``.

    | Metrics | Labels |
    |---|---|
    | `connections`, `connections_opened_total` | `transport` |
    | `messages_sent_total`, `messages_received_total` | `transport` |
    | `bytes_sent_total`, `bytes_received_total` | `transport` |
    | `bytes_written_total`, `bytes_read_total`, in peers' memory | `transport` |
    | `bytes_written_by_peer_total`, `bytes_read_by_peer_total`, in this process's | `transport` |
    | `pinned_bytes` | |
    | `rpc_calls_total`, `rpc_calls_in_flight`, `rpc_duration_seconds` | `side`, `method` |
    | `rpc_errors_total` | `side`, `method`, `cause` |

    A `cause` is `remote`, `unavailable`, `timeout`, `cancelled`, `message`, `connection` or
    `other`. No label comes from a peer, so a method that the service lacks counts as ``(unknown)``.
    Each attempt of a pool counts as a call. A stream that its reader leaves is no error. Nor is the
    cancelling of a call that aiordma made for itself, as when a `Subscriber` closes.
    """

    def __init__(self) -> None:
        self._families = _require("prometheus_client.core", "prometheus-client")
        self._series: dict[tuple[Side, str], _Series] = {}
        self._lock = threading.Lock()  # scrapes come from a thread of their own
        super().__init__(self._measure)

    @contextmanager
    def _measure(self, side: Side, method: str, *_: object) -> Iterator[None]:
        with self._lock:
            if (series := self._series.get((side, method))) is None:
                series = self._series[side, method] = _Series()
            series.running += 1
        began, cause = time.perf_counter(), None
        try:
            yield
        except BaseException as error:
            cause = _cause_of(error)
            raise
        finally:
            seconds = time.perf_counter() - began
            with self._lock:
                series.running -= 1
                series.seconds += seconds
                series.buckets[bisect.bisect_left(_BUCKETS, seconds)] += 1
                if cause is not None:
                    series.errors[cause] += 1

    def collect(self) -> list[Any]:
        with self._lock:
            calls = self._call_metrics()
        return [*self._connection_metrics(), *calls]

    def _connection_metrics(self) -> Iterator[Any]:
        gauge, counter = self._families.GaugeMetricFamily, self._families.CounterMetricFamily
        statistics = aiordma.statistics()
        yield gauge("aiordma_pinned_bytes", "Memory pinned on devices.", statistics.pinned_bytes)
        for field, text in {"connections": "Connections that are open.", **_TOTALS}.items():
            kind = counter if field in _TOTALS else gauge
            family = kind(f"aiordma_{field}", text, labels=["transport"])
            for transport, totals in statistics.transports.items():
                family.add_metric([transport], getattr(totals, field))
            yield family

    def _call_metrics(self) -> list[Any]:
        families, labels = self._families, ["side", "method"]
        calls = families.CounterMetricFamily("aiordma_rpc_calls", "Calls ended.", labels=labels)
        errors = families.CounterMetricFamily(
            "aiordma_rpc_errors", "Calls that ended without a reply.", labels=[*labels, "cause"]
        )
        running = families.GaugeMetricFamily(
            "aiordma_rpc_calls_in_flight", "Calls that have not ended.", labels=labels
        )
        latency = families.HistogramMetricFamily(
            "aiordma_rpc_duration_seconds", "How long calls took.", labels=labels
        )
        bounds = [*map(str, _BUCKETS), "+Inf"]
        for key, series in self._series.items():
            calls.add_metric(key, sum(series.buckets))
            running.add_metric(key, series.running)
            below = list(zip(bounds, itertools.accumulate(series.buckets), strict=True))
            latency.add_metric(key, below, series.seconds)
            for cause, count in series.errors.items():
                errors.add_metric([*key, cause], count)
        return [calls, errors, running, latency]


class Tracing(_Observer):
    """From when this is made, each call has a client span, and a server span that is its child.

    Make one in each process. The context travels by the globally configured propagator, and spans
    that a handler makes continue the trace. Spans follow OpenTelemetry's stable RPC conventions. A
    call that fails, is cancelled or reaches its deadline has the error status, on both sides.

    | Span attribute | Value |
    |---|---|
    | `rpc.system.name`, and the older `rpc.system` | `aiordma` |
    | `rpc.method` | The method's name, or ``(unknown)`` on a server that lacks it |
    | `server.address`, `server.port` | The IP address and port of the worker's end |
    | `network.peer.address`, `network.peer.port` | The other end of the connection |
    | `aiordma.transport` | The connection's transport |
    | `error.type` | After a failure, the `RemoteError`'s `kind`, or else a `Collector`'s `cause` |
    | `rpc.status_code` | `OK`, or the same as `error.type` |

    A handler that is stopped at its deadline has the error type `cancelled`, and one that returns
    after its deadline has `timeout`.

    Args:
        tracer_provider: By default, OpenTelemetry's global one.
    """

    def __init__(self, tracer_provider: Any = None) -> None:
        self._trace = _require("opentelemetry.trace", "opentelemetry-api")
        self._propagate = _require("opentelemetry.propagate", "opentelemetry-api")
        self._context = _require("opentelemetry.context", "opentelemetry-api")
        self._tracer = self._trace.get_tracer("aiordma", tracer_provider=tracer_provider)
        super().__init__(self._span)

    @contextmanager
    def _span(
        self, side: Side, method: str, conn: aiordma.Connection | None, carrier: dict[str, str]
    ) -> Iterator[None]:
        attributes = _attributes(side, method, conn)
        deadline = context().deadline if side == "server" else None
        # Attached, rather than only named as the parent, so that the handler sees the baggage.
        parent = self._propagate.extract(carrier) if side == "server" else None
        token = self._context.attach(self._context.get_current() if parent is None else parent)
        kind = self._trace.SpanKind[side.upper()]
        try:
            with self._tracer.start_as_current_span(
                method, kind=kind, attributes=attributes
            ) as span:
                if side == "client":
                    self._propagate.inject(carrier)
                try:
                    yield
                except BaseException as error:
                    self._fail(span, getattr(error, "kind", _cause_of(error)))
                    raise
                if deadline is not None and anyio.current_time() >= deadline:
                    self._fail(span, "timeout")  # the handler returned, but too late
                else:
                    span.set_attribute("rpc.status_code", "OK")
        finally:
            self._context.detach(token)

    def _fail(self, span: Any, cause: str) -> None:
        """OpenTelemetry sets the status only for an `Exception`, and a cancellation is not one."""
        span.set_attributes({"error.type": cause, "rpc.status_code": cause})
        span.set_status(self._trace.Status(self._trace.StatusCode.ERROR))
