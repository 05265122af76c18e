"""One suite, over every transport and loop.

`support/selection.py` says which cases run unless `--whole-matrix` is given.
AIORDMA_TEST_EMULATED=1 says that this is the test VM, and scales sizes and counts down.
"""

import gc
import os
import sys
import tempfile

import anyio
import hypothesis
import pytest
import structlog.testing

import aiordma

from .support import fabric, selection, strict_card
from .support.helpers import SLOW, reserved_port
from .support.processes import Peer

collect_ignore = ["release", "vllm"]  # which have nox sessions of their own

HAS_GPU = os.path.exists("/dev/nvidiactl")
LOOPS = {
    "asyncio": ("asyncio", {}),
    "uvloop": ("asyncio", {"use_uvloop": True}),
    "trio": ("trio", {}),
}
TRANSPORTS = ["shm", "tcp", "strict", pytest.param("verbs", marks=pytest.mark.device)]

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """The secret that the tests' programs make for themselves must not be the developer's."""
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    os.environ["XDG_CONFIG_HOME"] = folder.name


def pytest_addoption(parser):
    parser.addoption("--whole-matrix", action="store_true", help="every transport and loop for all")
    parser.addoption("--verbs", action="store_true", help="only the tests on a real RDMA device")
    parser.addoption("--share", type=int, choices=[0, 1], help="one of two machines' tests")
    parser.addoption("--no-skips", action="store_true", help="a skipped test is a failure")


def pytest_ignore_collect(collection_path, config):
    share = config.option.share
    return (share is not None and selection.has_nothing_for(share, collection_path)) or None


def pytest_generate_tests(metafunc):
    if "transport" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("transports")
        chosen = [t for t in TRANSPORTS if not mark or getattr(t, "values", [t])[0] in mark.args]
        if metafunc.config.option.verbs and TRANSPORTS[-1] in chosen:
            chosen = TRANSPORTS[-1:]
        metafunc.parametrize("transport", chosen, indirect=True)


@pytest.hookimpl(tryfirst=True)  # so that `-k` and `-m` do not change which cases are chosen
def pytest_collection_modifyitems(config, items):
    option = config.option
    has_device = any(p.state == "ACTIVE" for d in aiordma.devices() for p in d.ports)
    if option.verbs and not has_device:
        raise pytest.UsageError("there is no active RDMA device")
    kept = [
        item
        for item in items
        if (has_device if item.get_closest_marker("device") else not option.verbs)
        and (SLOW or not item.get_closest_marker("guest"))
        and (HAS_GPU or not item.get_closest_marker("cuda"))
    ]
    if not option.whole_matrix:
        kept = [item for item in kept if not item.get_closest_marker("long")]
        kept = list(selection.thinned(kept, on_verbs=option.verbs))
    if option.share is not None:
        kept = list(selection.share_of(kept, option.share))
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    # torch goes last, so that the other tests run in a process that has not imported it.
    items[:] = sorted(kept, key=lambda item: "tensors" in item.name)
    gc.freeze()


_frozen_at = None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Keeps collections quick, by sparing them what imports and earlier files have left alive."""
    global _frozen_at
    if _frozen_at != (now := (item.path, len(sys.modules))):
        _frozen_at = now
        gc.collect()
        gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if item.config.option.no_skips and report.skipped:
        report.outcome = "failed"
    return report


@pytest.fixture(params=list(LOOPS))
def anyio_backend(request):
    return LOOPS[request.param]


@pytest.fixture
def loop_name(request, anyio_backend):
    return request.node.callspec.params["anyio_backend"]


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("AIORDMA_") and not name.startswith(("AIORDMA_TEST", "AIORDMA_VERBS")):
            monkeypatch.delenv(name)
    if SLOW:
        for name in ("CONNECT", "CLOSE"):
            monkeypatch.setenv(f"AIORDMA_{name}_TIMEOUT", "60")
        # A second path would make every connect slower. Tests of the default unset this.
        monkeypatch.setenv("AIORDMA_VERBS_DEVICES", os.environ.get("AIORDMA_VERBS_DEVICES", "rxe0"))


@pytest.fixture(autouse=True)
def logs():
    """The warnings and errors so far. A test that expects an error must remove it."""
    with structlog.testing.capture_logs() as entries:
        yield lambda level="warning": _take(entries, level)
    assert _take(entries, "error") == []


def _take(entries, level):
    taken = [entry for entry in entries if entry["log_level"] == level]
    entries[:] = [entry for entry in entries if entry["log_level"] != level]
    return taken


@pytest.fixture
def sysfs(monkeypatch, tmp_path):
    """An empty folder of devices, with the simulated device behind it."""
    fabric.install(monkeypatch, tmp_path)
    monkeypatch.delenv("AIORDMA_VERBS_DEVICES", raising=False)
    yield tmp_path
    strict_card.held.clear()
    strict_card.unplugged.clear()
    strict_card.mtus.clear()
    gc.collect()
    violations, strict_card.violations[:] = strict_card.violations[:], []
    assert violations == []


@pytest.fixture
def transport(request):
    if request.param != "strict":
        return request.param
    fabric.add_device(request.getfixturevalue("sysfs"), "card0")
    if request.node.get_closest_marker("cuda"):  # it copies with the CPU, which cannot reach a GPU
        request.getfixturevalue("monkeypatch").setenv("AIORDMA_VERBS_GPUDIRECT", "false")
    return "verbs"


@pytest.fixture
def configure(transport):
    return lambda **settings: aiordma.Config(transports=transport, **settings)


@pytest.fixture
def port():
    """For a test whose server is absent, late or restarted."""
    with reserved_port() as port:
        yield port


@pytest.fixture
async def join():
    """Connects two ends in this process: the initiator, then the acceptor."""
    opened = []

    async def join(near_config, far_config=None):
        async with aiordma.listen(port=0, config=far_config or near_config) as listener:
            opened.append(await aiordma.connect("127.0.0.1", listener.port, config=near_config))
            opened.append(await listener.accept())
        return opened[-2:]

    yield join
    for conn in opened:
        conn.abort()
    await anyio.lowlevel.checkpoint()


@pytest.fixture
def make_pair(configure, join):
    return lambda **settings: join(configure(**settings))


@pytest.fixture
async def pair(make_pair):
    return await make_pair()


@pytest.fixture
async def spawn(configure, loop_name):
    """Starts a `Peer`. All peers of a test dial one listener, `peer.listener`."""
    peers, listeners = [], []

    async def spawn(role, *args, loop=loop_name, **settings):
        config = configure(**settings)
        if not listeners:
            listeners.append(await aiordma.listen(port=0, config=config))
        peers.append(peer := Peer(role, args, listeners[0].port, config, loop))
        peer.listener, peer.conn = listeners[0], None
        with anyio.fail_after(120):
            peer.conn = await listeners[0].accept()
        return peer

    def forget(peer):
        peers.remove(peer)
        peer.close()
        peer.conn.abort()

    spawn.forget = forget
    yield spawn
    for peer in peers:
        peer.close()
        if peer.conn is not None:
            peer.conn.abort()
    for listener in listeners:
        await listener.aclose()
    await anyio.lowlevel.checkpoint()
