"""The how-to pages that need a network of their own, with their commands run as written."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ..support.programs import NO_NETWORK, ROOT, run

# The PID namespace ends the servers.
CONTAINED = "unshare", "-rnmpf", "--mount-proc", "--kill-child"
# This shell is node2. `serve_on_node1` returns once the server is up, and sets `secret`.
TWO_HOSTS = """
set -e
mount -t tmpfs none /run
ip netns add node1
ip link add near type veth peer name far netns node1
ip addr add 192.0.2.2/24 dev near
ip link set near up
on_node1() { nsenter --net=/run/netns/node1 env -C "$NODE1" HOME="$NODE1" sh -ec "$1"; }
on_node1 'ip addr add 192.0.2.1/24 dev far; ip link set far up'
echo 192.0.2.1 node1 > /run/hosts
mount --bind /run/hosts /etc/hosts
serve_on_node1() {
    mkfifo /run/output
    on_node1 "$1" > /run/output &
    { read secret; read serving; } < /run/output
}
"""


def blocks(page, language):
    text = (ROOT / "docs/how-to" / page).read_text()
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def expected_output(program):
    return re.findall(r"# -> (.*)", program)


@pytest.fixture
def homes():
    """Unlike `tmp_path`, it does not keep a gigabyte of copies after the run."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def test_distilgpt2s_tensors_are_served_by_one_host_and_loaded_on_another(homes):
    from huggingface_hub import constants, snapshot_download

    _install, download, *commands = blocks("hugging-face.md", "sh")
    serve_folder, get_from_folder, serve_cache, get_from_cache = commands
    (program,) = blocks("hugging-face.md", "py")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    (node1 := homes / "node1").mkdir()

    # Through the developer's cache, so that the model is downloaded only once.
    snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "*.safetensors"])
    (node1 / ".cache/huggingface").mkdir(parents=True)
    (node1 / ".cache/huggingface/hub").symlink_to(constants.HF_HUB_CACHE)
    online = os.environ | {"PATH": path, "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    subprocess.run(download, shell=True, check=True, cwd=node1, env=online)

    def on_a_fresh_node2(name, serve, commands):
        (home := homes / name).mkdir()
        script = f"{TWO_HOSTS}serve_on_node1 {shlex.quote(serve)}\n"
        script += commands.replace("THE_SECRET", "$secret")
        variables = {"PATH": path, "HOME": home, "NODE1": node1}
        variables["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
        command = *CONTAINED, "sh", "-c", script
        result = subprocess.run(command, cwd=home, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.splitlines()

    load = shlex.join(["python", "-c", program])
    output = on_a_fresh_node2("first", serve_folder, get_from_folder + load)
    assert output == expected_output(program)

    # The same files load alike, and comparing them is cheaper than importing torch again.
    compare = "for file in config.json model.safetensors tokenizer.json; do\n"
    compare += "cmp distilgpt2/$file ../first/distilgpt2/$file; done"
    on_a_fresh_node2("second", serve_cache, get_from_cache + compare)


def test_the_dask_page():
    (program,) = blocks("dask.md", "py")
    assert run("-c", program, wrapper=NO_NETWORK).stdout.splitlines() == expected_output(program)
