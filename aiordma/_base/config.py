"""Settings, from arguments or from ``AIORDMA_*`` variables."""

import math
import numbers
import os
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec

from .log import log, printable

TRANSPORTS = ("shm", "verbs", "tcp")
BINDINGS = ("ibverbs", "pyverbs")

BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_TIME_UNITS = {"": 1, "s": 1, "sec": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "min": 60}


class _Rule(NamedTuple):
    accepts: str
    convert: Callable[[Any], Any]  # raises ValueError, TypeError or KeyError


def _require(value: Any, condition: object) -> Any:
    if not condition:
        raise ValueError
    return value


def quantity(value: Any, units: dict[str, Any]) -> Any:
    if isinstance(value, str):
        match = re.fullmatch(r"([\d._]+(?:e[-+]?\d+)?)\s*(\D*)", value.strip().lower())
        match = _require(match, match)
        value = float(match[1]) * units[match[2]]
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return _require(value, real and math.isfinite(value))


def _size(least: int) -> _Rule:
    def convert(value: Any) -> int:
        size = quantity(value, BYTE_UNITS)
        return int(_require(size, least <= size < 1 << 62))

    return _Rule(f'a size of at least {least} bytes, such as 4194304 or "4MiB"', convert)


def _seconds(least: float) -> _Rule:
    def convert(value: Any) -> float:
        seconds = quantity(value, _TIME_UNITS)
        return float(_require(seconds, least <= seconds <= 1e6))

    return _Rule(f'seconds from {least:g} to 1000000, such as 2.5 or "50ms"', convert)


def _whole(least: int, most: int) -> _Rule:
    def convert(value: Any) -> int:
        if isinstance(value, str):
            value = int(value, 16 if value.strip().lower().startswith("0x") else 10)
        is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        return int(_require(value, is_whole and least <= int(value) <= most))

    return _Rule(f"a whole number from {least} to {most}", convert)


def _one_of(*choices: object) -> _Rule:
    by_text = {str(choice): choice for choice in choices}
    return _Rule(f"one of {', '.join(by_text)}", lambda value: by_text[str(value).strip().lower()])


_SWITCH_WORDS = dict.fromkeys(("true", "1", "on", "yes"), True)
_SWITCH_WORDS |= dict.fromkeys(("false", "0", "off", "no"), False)
_SWITCH = _Rule("true or false", lambda value: _SWITCH_WORDS[str(value).strip().lower()])


def _automatic_or(rule: _Rule) -> _Rule:
    def convert(value: Any) -> Any:
        return None if str(value).strip().lower() in ("none", "auto") else rule.convert(value)

    return _Rule(f"{rule.accepts}, or None for automatic", convert)


def _names(value: Any) -> tuple[str, ...]:
    words = re.split(r"[\s,]+", value) if isinstance(value, str) else value or ()
    return tuple(dict.fromkeys(name for word in words if (name := str.strip(word))))


def _device_names(value: Any) -> Any:
    names = _names(value)
    return _require(names, all(re.fullmatch(r"[\^=]*[^:^=]*(:[1-9]\d*(:.*)?)?", n) for n in names))


def _transports(value: Any) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.lower() for name in _names(value)))
    if value is TRANSPORTS or names == ("auto",):
        return TRANSPORTS  # this very object, by which `Config` knows that none were named
    _require(names, names and set(names) <= set(TRANSPORTS))
    return names


def bare_text(text: str) -> str:
    """Without the space, line ends and byte-order mark that come with text from a file."""
    return text.strip().removeprefix("\ufeff").strip()


def _secret(value: Any) -> Any:
    value = bare_text(value) if isinstance(value, str) else value
    return _require(value, value is None or (isinstance(value, str | bytes) and value))


_rules: dict[str, _Rule] = {}


def _checked(field: str, value: Any, source: str) -> Any:
    rule = _rules[field]
    try:
        return rule.convert(value)
    except (ValueError, TypeError, KeyError, OverflowError):
        given = "" if field == "secret" else f", not {value!r}"
        raise ValueError(f"{source} must be {rule.accepts}{given}") from None


_variables: set[str] = set()
# The test suite's, and those that Kubernetes sets for a service named aiordma.
_OTHERS_VARIABLES = re.compile(r"AIORDMA_TEST_|\w+_SERVICE_(HOST|PORT)|\w+_PORT(_\d+_|=tcp://)")


def _notice_unknown_variables() -> None:
    for name in os.environ:
        is_unknown = name[:8].upper() == "AIORDMA_" and name not in _variables
        if is_unknown and not _OTHERS_VARIABLES.match(f"{name}={os.environ.get(name)}"):
            _warn_of_variable(name)


@cache  # so that it is said once
def _warn_of_variable(name: str) -> None:
    import difflib

    (nearest,) = difflib.get_close_matches(name.upper(), _variables, 1, cutoff=0)
    log("warning", "ignored a variable that is no setting", name=printable(name), nearest=nearest)


def _setting(field: str, default: object, rule: _Rule) -> Any:
    _rules[field] = rule
    _variables.add(variable := "AIORDMA_" + field.upper().replace(".", "_"))

    def from_environment() -> Any:
        text = os.environ.get(variable, "").strip()
        return _checked(field, text, f"{field} (from {variable})") if text else default

    return msgspec.field(default_factory=from_environment)


def _check_fields(config: msgspec.Struct, prefix: str) -> None:
    for name in config.__struct_fields__:
        value = _checked(prefix + name, getattr(config, name), prefix + name)
        msgspec.structs.force_setattr(config, name, value)


class VerbsConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Settings of the verbs transport. A field left out is read from ``AIORDMA_VERBS_<FIELD>``.

    `None` lets aiordma choose. docs/explanation/rdma.md#how-a-path-is-chosen says how it does.

    Attributes:
        binding: The code that calls libibverbs: ``"ibverbs"``, which is aiordma's own and the
            automatic choice, or ``"pyverbs"``.
        devices: The devices to use, written as in ``NCCL_IB_HCA``. See
            docs/how-to/set-up-rdma.md#name-the-cards.
        port: The port number on each device.
        gid_index: The entry of the port's GID table.
        mtu: An upper bound on the path MTU, from 256 to 4096. By default it is the port's.
        lanes: How many queue pairs carry reads and writes, on each device.
        cq_depth: A connection's share of the completion queue, for its frames. About half as many
            can be in flight. A value above 4,127 has no further effect.
        service_level: The InfiniBand service level.
        traffic_class: On RoCE v2, the DSCP and ECN byte.
        hop_limit: How many routers a packet may cross. On RoCE the kernel replaces it with that of
            the IP route.
        pkey_index: The entry of the port's partition table.
        timeout: A packet is resent after ``4.096 µs * 2 ** timeout``. By default it is fitted to
            `peer_timeout`.
        retry_count: How often a packet is resent before its path fails. It is at most 6, since 7
            means "for ever" on Soft-RoCE.
        max_rd_atomic: How many reads may be in flight on a lane. By default it is what both devices
            allow, up to 16.
        relaxed_ordering: Let the card reorder its PCIe writes of payload, which many hosts need for
            full speed. What tells the program that bytes have arrived stays in order.
        gpudirect: Let the card read and write GPU memory. If false, that memory is staged through
            the host.
    """

    binding: str | None = _setting("verbs.binding", None, _automatic_or(_one_of(*BINDINGS)))
    devices: tuple[str, ...] = _setting(
        "verbs.devices",
        (),
        _Rule('device names, such as "mlx5_0,mlx5_1:2" or "^mlx5_3"', _device_names),
    )
    port: int | None = _setting("verbs.port", None, _automatic_or(_whole(1, 255)))
    gid_index: int | None = _setting("verbs.gid_index", None, _automatic_or(_whole(0, 255)))
    mtu: int | None = _setting(
        "verbs.mtu", None, _automatic_or(_one_of(256, 512, 1024, 2048, 4096))
    )
    lanes: int = _setting("verbs.lanes", 2, _whole(1, 16))
    cq_depth: int = _setting("verbs.cq_depth", 200, _whole(128, 16384))
    service_level: int = _setting("verbs.service_level", 0, _whole(0, 15))
    traffic_class: int = _setting("verbs.traffic_class", 0, _whole(0, 255))
    hop_limit: int = _setting("verbs.hop_limit", 64, _whole(1, 255))
    pkey_index: int = _setting("verbs.pkey_index", 0, _whole(0, 65535))
    timeout: int | None = _setting("verbs.timeout", None, _automatic_or(_whole(1, 31)))
    retry_count: int = _setting("verbs.retry_count", 6, _whole(0, 6))
    max_rd_atomic: int | None = _setting("verbs.max_rd_atomic", None, _automatic_or(_whole(1, 255)))
    relaxed_ordering: bool = _setting("verbs.relaxed_ordering", True, _SWITCH)
    gpudirect: bool = _setting("verbs.gpudirect", True, _SWITCH)

    def __post_init__(self) -> None:
        _check_fields(self, "verbs.")


_rules["verbs"] = _Rule("a VerbsConfig", lambda v: _require(v, isinstance(v, VerbsConfig)))


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """Settings for connecting and listening. A field left out is read from ``AIORDMA_<FIELD>``.

    Sizes are in bytes, or text such as ``4MiB``, ``4M`` (the same) or ``4MB`` (decimal). Times are
    in seconds, or text such as ``50ms`` or ``20us``. Spaces around a value are ignored, an empty
    variable counts as unset, and case matters only in a secret and a device's name. An ``AIORDMA_``
    variable that is no setting logs a warning with the nearest name.

    Where the two sides differ on `queue_bytes`, `max_message`, `max_queues` or `tcp_lanes`, the
    smaller value holds.

    Attributes:
        transports: A connection takes the first that both sides allow and that works, in the
            dialling side's order. ``"auto"`` means the default.
        secret: What both sides must prove that they know. With `None`, it is the user's own: see
            docs/explanation/security.md#the-secret.
        insecure: Use no secret, and let anybody in. Both sides must say so, and neither may set
            `secret` too.
        spin: How long `recv` polls before it sleeps.
        cross_memory: On shm, let each side copy straight to and from the other's ordinary memory,
            where the kernel allows that. If it is false on either side, neither tries.
        tcp_lanes: On TCP, the most further sockets that bulk data is spread over, up to 32. With 0
            there are none.
        connect_timeout: The time for dialling and the handshake together. An RPC call with no
            timeout, or a pipeline, also waits this long for a handler of your own to start its
            service.
        close_timeout: How long `aclose` and `revoke` wait for a peer that moves no byte.
        peer_timeout: How long a host may be silent before it counts as dead. The kernel counts in
            whole seconds, and needs at least 2. A live peer that moves no byte for this long may
            lose what others are waiting for, such as its places in an RPC service's `max_calls`.
        queue_bytes: How much a queue may hold unread before its sender waits. Memory is taken only
            as messages arrive, and each message counts 128 bytes more than its size.
        listener_bytes: How much all the clients of one listener may have unread together. With
            `None` it is 1 GiB, or four times `queue_bytes` if that is more. See
            docs/explanation/flow-control.md#many-clients.
        max_message: The size of the largest message, once it is encoded.
        max_queues: How many queues each side may have open on one connection. A queue counts until
            both sides have closed it.
        max_connections: How many connections one listener may have. A connection counts until it
            has both been accepted and ended.
        verbs: Settings of the verbs transport.

    Raises:
        ValueError: a value is not acceptable. The message names the field and what it accepts.
    """

    transports: tuple[str, ...] = _setting(
        "transports", TRANSPORTS, _Rule(f"one or more of {', '.join(TRANSPORTS)}", _transports)
    )
    secret: str | bytes | None = _setting(
        "secret", None, _Rule("a non-empty str or bytes, or None", _secret)
    )
    insecure: bool = _setting("insecure", False, _SWITCH)
    spin: float = _setting("spin", 0.0, _seconds(0))
    cross_memory: bool = _setting("cross_memory", True, _SWITCH)
    tcp_lanes: int = _setting("tcp_lanes", 16, _whole(0, 32))
    connect_timeout: float = _setting("connect_timeout", 10.0, _seconds(0.001))
    close_timeout: float = _setting("close_timeout", 10.0, _seconds(0.001))
    peer_timeout: float = _setting("peer_timeout", 10.0, _seconds(0.001))
    queue_bytes: int = _setting("queue_bytes", 32 << 20, _size(1))
    listener_bytes: int | None = _setting("listener_bytes", None, _automatic_or(_size(1 << 16)))
    max_message: int = _setting("max_message", 1 << 30, _size(1))
    max_queues: int = _setting("max_queues", 1024, _whole(1, 1 << 20))
    max_connections: int = _setting("max_connections", 4096, _whole(1, 1 << 24))
    verbs: VerbsConfig = msgspec.field(default_factory=VerbsConfig)

    def __post_init__(self) -> None:
        _check_fields(self, "")
        _notice_unknown_variables()
        if self.insecure and self.secret is not None:
            raise ValueError(
                "insecure (or AIORDMA_INSECURE) and secret (or AIORDMA_SECRET) are both set; "
                "leave out one"
            )

    @property
    def _names_transports(self) -> bool:
        return self.transports is not TRANSPORTS

    def __reduce__(self) -> tuple[Any, ...]:
        fields = msgspec.structs.asdict(self)
        fields["transports"] = self.transports if self._names_transports else "auto"
        return partial(type(self), **fields), ()

    def __rich_repr__(self) -> Iterator[tuple[str, object]]:  # type: ignore[override]
        for name in self.__struct_fields__:
            yield name, "<hidden>" if name == "secret" and self.secret else getattr(self, name)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self.__rich_repr__())})"


def config_or_default(config: Config | None) -> Config:
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"config must be an aiordma.Config, not {type(config).__name__}")
    return config or Config()
