"""The command line, run as a user would."""

import json
import re

import pytest

import aiordma

from ..support.programs import cli, started

real_transports = pytest.mark.transports("shm", "tcp", "verbs")
QUICK = ["--seconds", "0.02", "--large", "512KiB"]


@real_transports
def test_demo(transport):
    output = cli("demo", "--transport", transport.upper()).stdout
    assert f"over {transport}" in output
    assert "came back intact" in output
    assert re.search(r"Round trip +[\d,.]+ µs", output)


def test_bench_alone():
    result = cli("bench", "--json", *QUICK)
    figures = json.loads(result.stdout)
    assert (figures["transport"], figures["large_bytes"]) == ("shm", 512 << 10)
    assert figures["round_trip_p99_us"] >= figures["round_trip_us"] > 0
    assert (figures["pages"], figures["page_bytes"]) == (32, 16 << 10)
    assert figures["write_pages_mb_per_second"] > 0 < figures["read_pages_mb_per_second"]
    assert figures["here"] == figures["there"] and figures["here"]["memory"] == "host"
    assert "[6/6] read" in result.stderr


@real_transports
@pytest.mark.sample
def test_bench_and_doctor_against_a_listener(transport):
    with started("-m", "aiordma", "bench", "--listen", "-t", transport, "127.0.0.1:0") as listener:
        address = "127.0.0.1:" + re.search(r"(\d+), for this host", listener.stdout.readline())[1]
        table = cli("bench", address, "-t", transport, *QUICK).stdout
        assert f"{transport} on " in table
        assert "| Write, 512 KiB" in table and "| Read, 32 scattered pages of 16 KiB" in table
        assert "unknown" not in table and ("| Card " in table) == (transport == "verbs")
        assert table.count(" by ib_") == (3 if transport == "verbs" else 0)
        output = cli("doctor", address, status=int(transport != "verbs")).stdout
    assert f"programs would use {transport}" in output
    assert "see `aiordma doctor`" not in output
    assert ("ok    path" if transport == "verbs" else "FAIL  path") in output


@pytest.mark.device
@pytest.mark.sample
def test_doctor_and_devices_with_a_device():
    assert "ok    test write" in cli("doctor").stdout
    assert f"{aiordma.devices()[0].name}: " in cli("devices").stdout


def test_doctor_and_devices_say_what_is_missing():
    assert len(json.loads(cli("devices", "--json").stdout)) == len(aiordma.devices())
    output = cli("doctor", status=1, AIORDMA_TRANSPORTS="tcp").stdout
    assert "leaves out verbs" in output
    assert "locked memory" in output
    assert aiordma.devices() or "rdma link add" in output


def test_bad_input_gets_one_clear_line():
    assert "AIORDMA_SPIN" in cli("demo", status=2, AIORDMA_SPIN="fast").stderr
    assert "shm, verbs, tcp" in cli("demo", "-t", "rdma", status=2).stderr
    assert "AIORDMA_SPIN" in cli("bench", status=2, AIORDMA_SPIN="fast").stderr
    assert "not a size" in cli("bench", "--large", "big", status=2).stderr
    assert "not the number of a GPU" in cli("bench", "--gpu", "all", status=2).stderr
    assert "unknown scheme" in cli("bench", "http://node1", status=1).stderr
