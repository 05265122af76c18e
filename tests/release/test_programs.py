"""What the newest release's manual tells its readers to run, on today's package."""

import json
import re
import subprocess
import urllib.request

import pytest

from ..support.programs import NO_NETWORK, ROOT
from .builds import address_of, expect

pytestmark = pytest.mark.newest_release
both_transports = pytest.mark.parametrize("over", ["shm", "tcp"])
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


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


def test_the_readmes_fragments_run(new):
    output = new.run(ROOT / "tests/support/readme_fragments.py", "README.md", wrapper=NO_NETWORK)
    assert output.splitlines() == ["the pages arrived", "the weights arrived"]


def test_every_public_name_command_and_parameter_is_still_taken(old, new):
    before, now = (json.loads(build.run(ROOT / "tests/release/surface.py")) for build in (old, new))
    assert {"aiordma.sync.Queue.send", "aiordma objects get -r"} < before.keys()
    assert sorted(before.keys() - now.keys()) == []

    def named(parameters, trait="name"):
        return [each["name"] for each in parameters if each[trait]]

    for name, were in before.items():
        by_position = named(were, "by_position")
        assert named(now[name], "by_position")[: len(by_position)] == by_position, name
        assert set(named(were)) <= set(named(now[name])), name
        assert not were or set(named(now[name], "required")) <= set(named(were, "required")), name


def test_no_example_is_left_out(new):
    tested = {"controller", "hello", "http_gateway", "kv_cache", "moe", "web_app", "worker"}
    tested |= {"pipeline", "token_stream", "weights"}
    examples = {path.stem for path in new.folder.glob("examples/[!_]*")}
    assert examples == tested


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


def test_weights(new):
    lines = new.run("examples/weights.py", "--steps=40").splitlines()
    (last,) = (line for line in lines if line.startswith("trainer: step 40,"))
    assert lines.count(last.replace("trainer", "replica")) == 2


def test_pipeline(new):
    options = "--split-layer=3", "--tokens=2", "--prompt=Once upon a"
    assert new.run("examples/pipeline/generate.py", "both", *options).startswith("Once upon a time")


def test_token_stream(new):
    uvicorn = "-m", "uvicorn", "examples.token_stream:app", "--port=0"
    with (
        new.started("examples/token_stream.py", "127.0.0.1:0") as worker,
        new.started(*uvicorn, stderr=subprocess.STDOUT, WORKERS=address_of(worker)) as app,
        HTTP.open(
            expect(app, r"http://[\d.:]+")[0] + "/generate?prompt=Once+upon+a&tokens=2"
        ) as reply,
    ):
        assert reply.read().startswith(b" time")


def test_the_commands_for_whole_folders(new, tmp_path):
    for name in ("store", "in/below"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "in/below/file").write_text("text")
    serve = "-m", "aiordma", "objects", "serve", tmp_path / "store", "--listen=127.0.0.1:0"
    with new.started(*serve) as server:
        at = "--server=" + address_of(server)
        new.cli("objects", "put", "-r", "key", tmp_path / "in", at)
        assert new.cli("objects", "ls", "key", at) == "key/below/file\n"
        new.cli("objects", "get", "-r", "key", tmp_path / "out", at)
        new.cli("objects", "rm", "-r", "key", at)
        assert new.cli("objects", "ls", at) == ""
    assert (tmp_path / "out/below/file").read_text() == "text"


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


def test_bench_and_doctor_against_a_listener(new):
    with new.started("-m", "aiordma", "bench", "--listen", "127.0.0.1:0") as listener:
        address = address_of(listener)
        quick = "--json", "--seconds=0.02", "--large=512KiB"
        assert json.loads(new.cli("bench", address, *quick))["transport"] == "shm"
        assert "programs would use shm" in new.cli("doctor", address, statuses=(0, 1))
