"""What `aiordma doctor` says of hosts with several cards. They are simulated."""

import json
import subprocess
import sys
from contextlib import contextmanager

import anyio.from_thread
import pytest
from click.testing import CliRunner

import aiordma
from aiordma._rdma import sysfs as real_sysfs
from aiordma.cli import doctor
from aiordma.cli.partner import follow_orders

from ..support import strict_card
from ..support.helpers import MIB
from ..support.hosts import FRONT_END, Host, gpu_address, gpu_host
from ..support.programs import ROOT


@pytest.fixture
def be(sysfs, monkeypatch):
    """Makes this process that host."""
    monkeypatch.setattr(doctor, "_library", lambda: doctor.Finding("ok", "library", "simulated"))
    monkeypatch.setattr(doctor, "_gpu_tensor", lambda: None)
    monkeypatch.setenv("AIORDMA_TRANSPORTS", "verbs,tcp")

    def be(host):
        monkeypatch.setattr(real_sysfs, "ROOT", host.root)
        return host

    return be


def examine(*arguments, status=0):
    result = CliRunner().invoke(doctor.doctor, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


@contextmanager
def listening(handler):
    with anyio.from_thread.start_blocking_portal() as portal:
        with portal.wrap_async_context_manager(aiordma.serve(handler, port=0)) as server:
            yield f"127.0.0.1:{server.port}"


def test_it_draws_each_gpu_and_node_with_its_cards(sysfs, be):
    host = be(gpu_host(sysfs))
    host.add_roce("efa0", "10.9.0.1/24", max_rd_atomic=0)
    output = examine()
    node_0, node_1 = output.split("NUMA node 0\n")[1].split("NUMA node 1\n")
    assert "host memory: mlx5_0, mlx5_1, mlx5_2, mlx5_3 (on the same NUMA node)" in node_0
    assert f"GPU {gpu_address(5)}: mlx5_5 (under the same PCI switch)" in node_1
    assert f"only if no faster card reaches the peer: {FRONT_END}\n" in output
    assert "note  efa0:1: it lacks usable reliable-connected queue pairs" in output
    assert output.endswith("RDMA works here.\n")


def test_it_shows_the_pairs_that_work_and_what_each_carried(sysfs, be, monkeypatch):
    be(gpu_host(sysfs))
    monkeypatch.setenv("AIORDMA_SECRET", "not for a bug report")
    strict_card.unplugged.add("mlx5_7")
    with listening(follow_orders) as address:
        text = examine("--json", address)
        output = examine(address)
    assert "not for a bug report" not in text
    report = json.loads(text)
    carried = {pair["here"][:6]: pair["carried_bytes"] for pair in report["peer"]["pairs"]}
    assert set(carried) == {f"mlx5_{n}" for n in range(7)}
    assert sum(carried.values()) == report["peer"]["written_bytes"] == 32 * MIB
    assert sum(map(bool, carried.values())) > 1
    assert (
        "did not arrive"
        in report["peer"]["failed"]["mlx5_7:1 (10.0.0.113) to mlx5_7:1 (10.0.0.113)"]
    )
    assert report["works"] and report["settings"]["lanes"] == 2 and len(report["devices"]) == 9
    assert report["host"]["cards"][5]["subnets"] == ["10.0.0.80/28"]
    assert report["host"]["memory"][-1]["cards"] == ["mlx5_7"]
    assert "): carried " in output and "Wrote 32 MiB at" in output and "Failed: mlx5_7:1" in output


def test_another_programs_listener_is_sent_no_message(sysfs, be):
    async def shop(conn):
        orders.extend([order async for order in conn.queue("orders", object)])

    be(Host(sysfs)).add_roce("card", "10.0.0.1/24")
    orders = []
    with listening(shop) as address:
        output = examine(address)
    assert "card:1 (10.0.0.1) to card (10.0.0.1): carried the messages" in output
    assert "To see what they carry" in output and orders == []


def test_it_tells_an_iwarp_user_that_it_will_not_work(sysfs, be):
    host = be(Host(sysfs))
    host.add_card("irdma0", [], 100)  # no address would help it
    (host.root / "irdma0/node_type").write_text("4: RNIC\n")
    output = examine(status=1)
    assert "FAIL  irdma0:1: it is an iWARP device" in output and "IP address" not in output
    assert not json.loads(examine("--json", status=1))["works"]


def test_root_in_a_user_namespace_is_bound_by_the_limit():
    unshare = ["unshare", "--user", "--map-root-user"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are not allowed here")
    command = ["prlimit", "--memlock=65536", *unshare, sys.executable, "-m", "aiordma", "doctor"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "FAIL  locked memory: 64 KiB" in result.stdout and "user namespace" in result.stdout
