"""The small examples, run as a user would."""

import json
import os
import subprocess
import urllib.request

import pytest

from ..support.programs import expect, run, started

real_transports = pytest.mark.transports("shm", "tcp", "verbs")


@real_transports
def test_hello(transport):
    output = run("examples/hello.py", AIORDMA_TRANSPORTS=transport).stdout
    assert output == f"HELLO over {transport}\n"


@real_transports
@pytest.mark.sample
def test_kv_cache(transport):
    output = run("examples/kv_cache.py", AIORDMA_TRANSPORTS=transport).stdout
    assert "aborted request 1" in output
    assert output.count(f"layers intact, over {transport}") == 2


@real_transports
def test_the_worker_finds_a_restarted_controller(transport, monkeypatch, port):
    monkeypatch.setenv("AIORDMA_TRANSPORTS", transport)

    def submit(controller, job):
        print(job, file=controller.stdin, flush=True)
        assert controller.stdout.readline() == f"done: {job}\n"

    address = f"127.0.0.1:{port}"
    with started("examples/controller.py", address) as first:
        assert first.stdout.readline().split()[-1] == str(port)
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


def test_replicas_tensors_follow_the_trainers():
    lines = run("examples/weights.py", "--steps=120").stdout.splitlines()
    (last,) = (line for line in lines if line.startswith("trainer: step 120,"))
    assert lines.count(last.replace("trainer", "replica")) == 2


def test_distilgpt2s_tensors_stop_when_the_web_client_leaves():
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with started("examples/token_stream.py", "127.0.0.1:0") as worker:
        variables = os.environ | {"WORKERS": "127.0.0.1:" + expect(worker, r"port (\d+)")[1]}
        uvicorn = "-m", "uvicorn", "examples.token_stream:app", "--port=0"
        with started(*uvicorn, env=variables, stderr=subprocess.STDOUT) as app:
            url = expect(app, r"http://[\d.:]+")[0] + "/generate?prompt=Once+upon+a&tokens="
            with direct.open(url + "3") as response:
                assert (text := response.read()).startswith(b" time")
            expect(worker, "Made 3 of 3")
            with direct.open(url + "1000") as response:
                assert response.read(len(text)) == text
            assert int(expect(worker, r"Made (\d+) of 1000")[1]) < 1000
            with pytest.raises(urllib.error.HTTPError, match="422") as refusal:
                direct.open(url + "2000")
            refusal.value.close()
