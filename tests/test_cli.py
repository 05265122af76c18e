"""The command line and the examples, run as a user would."""

import json
import os
import re
import subprocess
import sys
import urllib.request

import pytest

import aiordma

from .support.programs import ROOT, cli, expect, run, started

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
    assert "[6/6] read" in result.stderr


@real_transports
def test_bench_and_doctor_against_a_listener(transport):
    with started("-m", "aiordma", "bench", "--listen", "-t", transport, "127.0.0.1:0") as listener:
        address = "127.0.0.1:" + re.search(r"\d+", listener.stdout.readline())[0]
        table = cli("bench", address, "-t", transport, *QUICK).stdout
        assert f"{transport} on " in table
        assert table.count(" by ib_") == (3 if transport == "verbs" else 0)
        output = cli("doctor", address, status=int(transport != "verbs")).stdout
    assert f"programs would use {transport}" in output
    assert ("ok    path" if transport == "verbs" else "FAIL  path") in output


@pytest.mark.device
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
    assert "not a size" in cli("bench", "--large", "big", status=2).stderr
    assert "unknown scheme" in cli("bench", "http://node1", status=1).stderr


@real_transports
def test_hello(transport):
    output = run("examples/hello.py", AIORDMA_TRANSPORTS=transport).stdout
    assert output == f"HELLO over {transport}\n"


@real_transports
def test_kv_cache(transport):
    output = run("examples/kv_cache.py", AIORDMA_TRANSPORTS=transport).stdout
    assert "aborted request 1" in output
    assert output.count(f"layers intact, over {transport}") == 2


@real_transports
def test_the_worker_finds_a_restarted_controller(transport, monkeypatch):
    monkeypatch.setenv("AIORDMA_TRANSPORTS", transport)

    def submit(controller, job):
        print(job, file=controller.stdin, flush=True)
        assert controller.stdout.readline() == f"done: {job}\n"

    with started("examples/controller.py", "127.0.0.1:0") as first:
        address = "127.0.0.1:" + first.stdout.readline().split()[-1]
        with started("examples/worker.py", address) as worker:
            submit(first, "one")
            first.kill()
            first.wait()
            with started("examples/controller.py", address) as second:
                second.stdout.readline()
                submit(second, "two")
                second.stdin.close()
                assert second.wait() == 0
            lines = [worker.stdout.readline().split()[0] for _ in range(6)]
    assert lines == ["connected", "got", "lost", "connected", "got", "the"]


def test_the_readmes_program_runs():
    program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    assert run("-c", program).stdout == "HELLO over shm\n"


def test_across_network_namespaces_it_falls_to_tcp_and_notices_a_cut_link():
    """`nox -s hosts` adds loss and delay, which need a kernel with netem."""
    command = ["unshare", "-rn", sys.executable, "-m", "tests.support.two_hosts", "namespaces"]
    variables = os.environ | {"AIORDMA_TRANSPORTS": "shm,tcp", "AIORDMA_TEST_WIRES": "none"}
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=variables)
    assert result.returncode == 0, result.stderr
    assert "tcp: intact" in result.stdout and "the pool recovered" in result.stdout
    assert "another network namespace" in result.stderr


FORK_AND_EXIT = """
import asyncio, os, sys, aiordma

async def main():
    async with aiordma.listen(port=0) as listener:
        near = await aiordma.connect("127.0.0.1", listener.port)
        far = await listener.accept()
    out, back = near.queue("q", int, capacity=1), far.queue("q", int)
    await out.send(0)
    if (child := os.fork()) == 0:
        sys.exit()  # unwinds the inherited loop, with a message unread in the shared ring
    os.waitpid(child, 0)
    for n in range(50):
        assert await back.recv() == n
        await out.send(n + 1)
    await near.aclose()
    print("unharmed")

asyncio.run(asyncio.wait_for(main(), 100))
"""


@real_transports
def test_a_forked_child_that_exits_normally_harms_nothing(transport):
    variables = os.environ | {"AIORDMA_TRANSPORTS": transport}
    result = subprocess.run([sys.executable, "-c", FORK_AND_EXIT], env=variables, stdout=-1)
    assert result.stdout == b"unharmed\n"


def test_the_fastapi_example_under_uvicorn():
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with started("examples/web_app.py", "127.0.0.1:0") as worker:
        variables = os.environ | {"WORKERS": "127.0.0.1:" + expect(worker, r"port (\d+)")[1]}
        uvicorn = "-m", "uvicorn", "examples.web_app:app", "--port=0"
        with started(*uvicorn, env=variables, stderr=subprocess.STDOUT) as app:
            url = expect(app, r"http://[\d.:]+")[0] + "/shout?text=hello"
            with direct.open(url) as response:
                assert json.load(response) == {"text": "HELLO"}
            worker.kill()
            worker.wait()
            with pytest.raises(urllib.error.HTTPError, match="503") as refusal:
                direct.open(url)
            refusal.value.close()
            app.terminate()
            expect(app, "Application shutdown complete")
