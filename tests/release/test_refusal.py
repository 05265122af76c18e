"""A release and today's package refuse each other, and both ends say why."""

import re
import subprocess

import pytest

from aiordma._protocol.handshake import VERSION

from .builds import address_of, expect

OLD = f"protocol version {VERSION} and this side version 1; install the same release on both"
NEW = f"protocol version 1 and this side version {VERSION}; upgrade both to the same release"


@pytest.mark.parametrize("serves", ["old", "new"])
def test_both_ends_name_both_versions(old, new, tmp_path, serves):
    ends = [(old, OLD), (new, NEW)]
    (server, server_says), (client, client_says) = ends if serves == "old" else ends[::-1]
    objects = "-m", "aiordma", "objects"
    serve = *objects, "serve", tmp_path, "--listen=127.0.0.1:0"
    with server.started(*serve, stderr=subprocess.STDOUT) as serving:
        at = "--server=" + address_of(serving)
        with client.started(*objects, "ls", at, stderr=subprocess.STDOUT) as listing:
            assert client_says in listing.stdout.read()
            assert listing.wait() == 1
        expect(serving, re.escape(server_says))
        assert server.cli("objects", "ls", at) == ""  # it goes on serving its own kind
