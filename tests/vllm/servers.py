"""Real `vllm serve` processes. `nox -s vllm` gives them a network namespace of their own."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from ..support.helpers import reserved_port, stop_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEASE = 6
BLOCK = 32
VARIABLES = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}


def until(condition, seconds=60):
    """vLLM tells of its state only when asked."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


class Server:
    def __init__(self, folder, model, *options, policy="recompute", extra=None, **variables):
        (plugin := folder / "stand_ins-1.dist-info").mkdir()
        (plugin / "METADATA").write_text("Name: stand-ins\nVersion: 1\n")
        entry = "[vllm.general_plugins]\nstand_ins = tests.vllm.kernels:install\n"
        (plugin / "entry_points.txt").write_text(entry)
        self._reservation = ExitStack()
        self.port = self._reservation.enter_context(reserved_port())
        connector = {
            "kv_connector": "AiordmaConnector",
            "kv_role": "kv_both",
            "kv_load_failure_policy": policy,
            "kv_connector_extra_config": {"kv_lease_duration": LEASE, **(extra or {})},
        }
        command = (
            *(Path(sys.executable).with_name("vllm"), "serve", model, "--served-model-name=model"),
            *("--host=127.0.0.1", f"--port={self.port}"),
            *("--dtype=float32", "--enforce-eager", "--max-model-len=512", f"--block-size={BLOCK}"),
            *("--kv-cache-memory-bytes=200000000", "-cc", '{"custom_ops": ["none"]}'),
            *("--kv-transfer-config", json.dumps(connector), *options),
        )
        path = os.pathsep.join([str(folder), str(Path(__file__).parents[2])])
        self.log = folder / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                env=os.environ | VARIABLES | variables | {"PYTHONPATH": path},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.url = f"http://127.0.0.1:{self.port}"

    def is_ready(self):
        assert self.process.poll() is None, self.log.read_text()[-8000:]
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health").is_success

    def post(self, route, **body):
        return httpx.post(self.url + route, json=body, timeout=120)

    def ask(self, prompt, params=None, **options):
        body = {"prompt": prompt, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
        return self.post("/v1/completions", **body | options, kv_transfer_params=params)

    def text(self, *arguments, **options):
        return self.ask(*arguments, **options).raise_for_status().json()["choices"][0]["text"]

    def alone(self, prompt):
        """What this server makes of the prompt with no cache, its own or another's."""
        return self.text(prompt, cache_salt=os.urandom(8).hex())

    def prefill(self, prompt):
        """The first half of what vLLM's proxy does. The second is to pass the result to decode."""
        params = {"do_remote_decode": True, "do_remote_prefill": False}
        params |= dict.fromkeys(f"remote_{x}" for x in ("engine_id", "block_ids", "host", "port"))
        return self.ask(prompt, params, max_tokens=1).json()["kv_transfer_params"]

    def metric(self, name):
        metrics = httpx.get(f"{self.url}/metrics").text
        return float(re.search(rf"^vllm:{name}\{{.*\}} (.*)", metrics, re.MULTILINE)[1])

    def holds_blocks(self):
        return self.metric("kv_cache_usage_perc") > 0

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()
        self._reservation.close()

    @contextmanager
    def frozen(self):
        try:
            leader = psutil.Process(self.process.pid)
            for process in (leader, *leader.children(recursive=True)):
                asyncio.run(stop_process(process.pid))
            yield
        finally:
            self.signal(signal.SIGCONT)

    @contextmanager
    def asking(self, prompt, params):
        """A request whose client leaves at the end of the block."""
        body = {"prompt": prompt, "kv_transfer_params": params, "stream": True}
        with httpx.stream("POST", f"{self.url}/v1/completions", json=body):
            until(self.holds_blocks)
            yield


@contextmanager
def running(*servers):
    try:
        until(lambda: all(server.is_ready() for server in servers), 600)
        yield servers
    finally:
        for server in servers:
            server.kill()
