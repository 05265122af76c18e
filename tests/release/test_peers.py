"""A release and today's package at the two ends of a connection. peer.py has the scenarios."""

import os
from pathlib import Path

import pytest

from .builds import DEADLINE, address_of

pytestmark = DEADLINE
PEER = Path(__file__).with_name("peer.py")


def connect(server, client, scenarios, **settings):
    settings |= {"AIORDMA_CONNECT_TIMEOUT": "60", "AIORDMA_CLOSE_TIMEOUT": "60"}
    assert server.package != client.package
    with (
        server.started("-P", PEER, "listen", *scenarios, **settings) as listener,
        client.started("-P", PEER, address_of(listener), *scenarios, **settings) as dialler,
    ):
        for process, build in ((dialler, client), (listener, server)):
            assert process.stdout.read().splitlines() == [*scenarios, build.package]
            assert process.wait() == 0


@pytest.mark.parametrize("over", ["shm", "tcp"])
@pytest.mark.parametrize(
    "scenario", ["queues", "transfers", "descriptors", "calls", "objects", "pipelines"]
)
def test_old_and_new_work_together(server_and_client, over, scenario):
    connect(*server_and_client, [scenario], AIORDMA_TRANSPORTS=over, AIORDMA_SECRET="shared")


@pytest.mark.parametrize("over", ["shm", "tcp"])
def test_what_the_release_lacks_goes_a_slower_way_or_is_refused(server_and_client, over):
    scenarios = ["parts", "concurrent_messages", "into_and_ties", "newer_calls"]
    connect(*server_and_client, scenarios, AIORDMA_TRANSPORTS=over)


def test_tensors_cross(server_and_client):
    connect(*server_and_client, ["tensors"], AIORDMA_TRANSPORTS="shm")


@pytest.mark.device
@pytest.mark.timeout(600, method="signal")
def test_old_and_new_work_together_on_verbs(server_and_client):
    """The scenarios share two processes, which are slow to start in the test VM."""
    verbs = {name: value for name, value in os.environ.items() if name.startswith("AIORDMA_VERBS_")}
    verbs |= {"AIORDMA_TRANSPORTS": "verbs", "AIORDMA_QUEUE_BYTES": "384KiB"}
    verbs.pop("AIORDMA_VERBS_DEVICES", None)  # so that each side offers all that it has
    scenarios = ["queues", "transfers", "parts", "concurrent_messages", "into_and_ties"]
    connect(*server_and_client, scenarios, **verbs)
