"""Parsing addresses as people type them, such as "node1:7471", into a host and a port."""

import ipaddress
import re

DEFAULT_PORT = 7471

Address = tuple[str, int]

_FORMS = 'use "host", "host:7471", "[::1]:7471" or "aiordma://host"'


def parse_address(text: str, port: int | str | None = None) -> Address:
    """Split `text` into host and port. The host may be empty."""
    if not isinstance(text, str):
        raise TypeError(f"an address is a string, not {type(text).__name__}; {_FORMS}")
    if re.search("[@?]", text):  # which is not shown, since it may hold a secret
        raise ValueError(f"an address takes no user, secret or query; {_FORMS}")
    scheme, separator, rest = text.strip().rpartition("://")
    if separator and scheme.lower() != "aiordma":
        raise ValueError(f"the address {text!r} has an unknown scheme; {_FORMS}")
    rest = rest.removesuffix("/")
    if "," in rest:
        raise ValueError(f"{text!r} is a list, and one address is wanted here")
    if port is None and re.fullmatch(r"[1-9][0-9]{0,4}", rest):  # Linux would take it for an IP
        raise ValueError(f"the address {text!r} is a port with no host; {_FORMS}")
    if re.search(r"[\x00-\x08\x0e-\x1f\x7f-\x9f/]", rest):
        raise ValueError(f"cannot read the address {text!r}; {_FORMS}")
    if match := re.fullmatch(r"\[([^\s\]]+)\](?:\s*:(.*))?|([^\s:/\[\]]*)(?:\s*:([^:]*))?", rest):
        host, inner = match[1] or match[3], match[2] if match[1] else match[4]
    elif _ip(rest):
        host, inner = rest, None
    else:
        raise ValueError(f"cannot read the address {text!r}; {_FORMS}")
    ports = {_port(given) for given in (inner, port) if given is not None}
    if len(ports) > 1:
        raise ValueError(f"the address {text!r} and the port {port} disagree; give the port once")
    return host, ports.pop() if ports else DEFAULT_PORT


def parse_peer_address(text: str, port: int | None = None) -> Address:
    """As `parse_address`, for an address to dial, which must name a host."""
    address = parse_address(text, port)
    if not address[0]:
        raise ValueError(f"the address {text!r} names no host")
    return address


def _port(given: int | str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", str(given).strip()) or int(given) > 65535:
        raise ValueError(f"the port must be a number from 0 to 65535, not {given!r}")
    return int(given)


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = _ip(host)
    return address is not None and address.is_loopback
