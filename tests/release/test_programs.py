"""What a release's manual tells its readers to run, on today's package."""

import json
import re
import subprocess
import urllib.request

import pytest

from .builds import DEADLINE, address_of, expect

pytestmark = DEADLINE
both_transports = pytest.mark.parametrize("over", ["shm", "tcp"])
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Dask finds its own address by routing to a public one, and these commands use fixed ports.
NO_NETWORK = "unshare", "-rn", "sh", "-c", 'ip link set lo up; exec "$@"', "-"


def python_blocks(source):
    pages = [source / "README.md", *sorted(source.glob("docs/*.md"))]
    blocks = {
        f"{page.name}-{number}": block
        for page in pages
        for number, block in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()))
    }
    assert blocks, f"{source} has no documented programs"
    return blocks


def test_each_build_runs_its_own_package(old, new):
    program = "import aiordma; print(*aiordma.__path__)"
    assert old.run("-c", program).strip() == old.package
    assert new.run("-c", program).strip() == new.package != old.package


def test_a_block_runs(new, block):
    assert new.run("-c", block).splitlines() == re.findall(r"# -> (.*)", block)


def test_no_example_is_left_out(new):
    tested = {"controller", "hello", "http_gateway", "kv_cache", "moe", "web_app", "worker"}
    downloads_a_model = {"pipeline"}
    examples = {path.stem for path in new.folder.glob("examples/[!_]*")}
    assert examples - downloads_a_model == tested


@both_transports
def test_hello(new, over):
    assert new.run("examples/hello.py", AIORDMA_TRANSPORTS=over) == f"HELLO over {over}\n"


@both_transports
def test_kv_cache(new, over):
    output = new.run("examples/kv_cache.py", AIORDMA_TRANSPORTS=over)
    assert "aborted request 1" in output
    assert output.count(f"layers intact, over {over}") == 2


def test_controller_and_worker(new):
    with (
        new.started("examples/controller.py", "127.0.0.1:0") as controller,
        new.started("examples/worker.py", address_of(controller)),
    ):
        controller.stdin.write("one\ntwo\n")
        controller.stdin.close()
        assert controller.stdout.read() == "done: one\ndone: two\n"
        assert controller.wait() == 0


def test_web_app(new):
    uvicorn = "-m", "uvicorn", "examples.web_app:app", "--port=0"
    with (
        new.started("examples/web_app.py", "127.0.0.1:0") as worker,
        new.started(*uvicorn, stderr=subprocess.STDOUT, WORKERS=address_of(worker)) as app,
        HTTP.open(expect(app, r"http://[\d.:]+")[0] + "/shout?text=hello") as response,
    ):
        assert json.load(response) == {"text": "HELLO"}


def test_http_gateway(new, tmp_path):
    (tmp_path / "in").write_bytes(data := bytes(range(251)) * 20_000)
    with new.started("examples/http_gateway.py", "serve", tmp_path, "--port=0") as gateway:
        port = "--port=" + expect(gateway, r"port (\d+)")[1]
        new.run("examples/http_gateway.py", "put", "a/b", tmp_path / "in", port)
        new.run("examples/http_gateway.py", "get", "a/b", tmp_path / "out", port)
    assert (tmp_path / "out").read_bytes() == (tmp_path / "a/b").read_bytes() == data


def test_mixture_of_experts(new):
    options = "--check", "--steps=0", "--metrics-port=0", "--listen=127.0.0.1:0"
    with new.started("examples/moe/controller.py", *options) as controller:
        metrics = expect(controller, r"http://\S+")[0]
        expect(controller, "3 workers.*equal to one process")
        with HTTP.open(metrics) as response:
            assert b'aiordma_rpc_calls_total{method="forward",side="client"}' in response.read()
        controller.terminate()
        assert controller.wait() == 0


def test_dask_commands(new):
    program = "-m", "tests.support.dask_programs", "commands"  # the release's; it checks a result
    with new.started(*program, wrapper=NO_NETWORK, AIORDMA_TRANSPORTS="shm") as cluster:
        assert cluster.wait() == 0


def test_demo(new):
    assert "over shm" in new.cli("demo")


def test_devices_and_doctor(old, new):
    before, now = (json.loads(build.cli("devices", "--json")) for build in (old, new))
    for was, device in zip(before, now, strict=True):
        assert device.keys() >= was.keys()
    assert new.cli("devices")
    assert "locked memory" in new.cli("doctor", statuses=(0, 1) if now else (1,))


def test_bench_keeps_its_fields(old, new):
    quick = "bench", "--json", "--seconds=0.02", "--large=512KiB"
    before, now = (json.loads(build.cli(*quick)) for build in (old, new))
    assert now.keys() >= before.keys()
    assert now["round_trip_us"] > 0


def test_bench_and_doctor_against_a_listener(server_and_client):
    server, client = server_and_client
    with server.started("-m", "aiordma", "bench", "--listen", "127.0.0.1:0") as listener:
        address = address_of(listener)
        quick = "--json", "--seconds=0.02", "--large=512KiB"
        assert json.loads(client.cli("bench", address, *quick))["transport"] == "shm"
        assert "programs would use shm" in client.cli("doctor", address, statuses=(0, 1))
