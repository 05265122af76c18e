"""Addresses and descriptors as text."""

import pytest

from aiordma import AccessError, RemoteBuffer
from aiordma._base.address import parse_address


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("node1", ("node1", 7471)),
        (" node1 : 80 ", ("node1", 80)),
        ("[::1]:80", ("::1", 80)),
        ("[::1]", ("::1", 7471)),
        ("fe80::1%eth0", ("fe80::1%eth0", 7471)),
        ("AIORDMA://node1/", ("node1", 7471)),
        (":0", ("", 0)),
    ],
)
def test_addresses(text, address):
    assert parse_address(text) == address


@pytest.mark.parametrize(
    "arguments",
    [("tcp://a",), ("a:http",), ("a:70000",), ("a b",), ("a:1", 2), ("[::1",), ("a", -1)],
)
def test_bad_addresses(arguments):
    with pytest.raises(ValueError, match=r"address|port"):
        parse_address(*arguments)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b", "is a list"),
        ("7471", "a port with no host"),
        ("localhost\0x", "cannot read"),
        ("user@node1", "takes no user"),
        ("aiordma://node1:7471/key", "cannot read"),
    ],
)
def test_what_would_reach_the_wrong_host_is_refused_by_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_address(text)


def test_descriptor_text_version_1():
    text = f"aiordma1.{'ab' * 16}.7.{'cd' * 16}.4096.8192"
    remote = RemoteBuffer.parse(f" {text}\r\n")
    assert (str(remote), len(remote), remote.connection_id) == (text, 8192, "ab" * 16)
    assert str(remote[100:][-2:]).endswith(".12286.2")
    assert "cdcd" not in repr(remote)
    for bad in ("", None, text[:-5], text + "x", text.replace("4096", "-1"), text[:-4] + "9" * 19):
        with pytest.raises(AccessError, match="malformed"):
            RemoteBuffer.parse(bad)
    with pytest.raises(AccessError, match="version"):
        RemoteBuffer.parse(text.replace("aiordma1", "aiordma2"))
