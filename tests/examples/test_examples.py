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
