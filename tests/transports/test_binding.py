"""Our declarations of libibverbs, and what the engine asks of a card."""

import os
import re
import subprocess
import threading
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import pytest

import aiordma
from aiordma import Config, VerbsConfig
from aiordma._rdma import binding, device

from ..conftest import LOOPS
from ..support import strict_card
from ..support.helpers import KIB, background, filled, lend_everything, noise, round_trip, until
from ..support.processes import run_on

pytestmark = pytest.mark.anyio
on_strict = pytest.mark.transports("strict")
on_verbs = pytest.mark.transports("strict", "verbs")

ABI = Path(__file__).parents[2] / "aiordma/_rdma/abi.h"
PATIENCE = 20


def verbs(**settings):
    return Config(transports="verbs", verbs=VerbsConfig(**settings))


@pytest.fixture
def require_in_c(tmp_path):
    """Fails unless each C expression is true, given both the real header and ours."""

    def compiled(source):
        (path := tmp_path / "check.c").write_text("#include <infiniband/verbs.h>\n" + source)
        command = [*os.environ.get("CC", "cc").split(), "-fsyntax-only", path]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    def require(claims):
        lines = [f'_Static_assert({claim}, "{claim}");' for claim in claims]
        result = compiled("\n".join([f'#include "{ABI}"', *lines]))
        assert result.returncode == 0, result.stderr

    with suppress(FileNotFoundError):
        if compiled("").returncode == 0:
            return require
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    give_up("it needs a C compiler and <infiniband/verbs.h> (Debian: libibverbs-dev)")


def fields_in(body):
    """Our name for each field that is used, and the real one."""
    for line in body.strip().splitlines():
        declaration, _, remark = line.partition(";")
        ours = re.search(r"(\w+)(\[\d+\]|\)\(.*)?$", declaration)  # a value, array or function
        if not ours[1].startswith("unused"):
            yield ours[1], (re.search(r"/\* as (\S+) \*/", remark) or ours)[1]


def test_every_struct_is_laid_out_as_in_the_real_header(require_in_c):
    text, claims = ABI.read_text(), []
    structs = re.findall(r"^struct abi_(\w+) \{([^\n]*)\n(.*?)^\};", text, re.M | re.S)
    assert len(structs) == text.count("{") > 0
    for name, remark, body in structs:
        ours, real = f"struct abi_{name}", f"struct ibv_{name}"
        relation = "<=" if "head" in remark else ">=" if "room to spare" in remark else "=="
        claims.append(f"sizeof({ours}) {relation} sizeof({real})")
        for field, real_field in fields_in(body):
            claims.append(f"offsetof({ours}, {field}) == offsetof({real}, {real_field})")
            claims.append(f"sizeof((({ours} *)0)->{field}) == sizeof((({real} *)0)->{real_field})")
    require_in_c(claims)


CONSTANTS = {
    "LOCAL_WRITE": "ACCESS_LOCAL_WRITE",
    "REMOTE_WRITE": "ACCESS_REMOTE_WRITE",
    "REMOTE_READ": "ACCESS_REMOTE_READ",
    "RELAXED_ORDERING": "ACCESS_RELAXED_ORDERING",
    "WRITE": "WR_RDMA_WRITE",
    "WRITE_WITH_IMM": "WR_RDMA_WRITE_WITH_IMM",
    "READ": "WR_RDMA_READ",
    "SIGNALED": "SEND_SIGNALED",
    "INLINE": "SEND_INLINE",
    "RELIABLE_CONNECTED": "QPT_RC",
    "INIT": "QPS_INIT",
    "READY_TO_RECEIVE": "QPS_RTR",
    "READY_TO_SEND": "QPS_RTS",
    "ERROR": "QPS_ERR",
    "STATE_MASK": "QP_STATE",
    "ADDRESS_MASK": "QP_AV",
    "SUCCESS": "WC_SUCCESS",
    "FLUSHED": "WC_WR_FLUSH_ERR",
    "REMOTE_ACCESS_ERROR": "WC_REM_ACCESS_ERR",
    "RETRIES_EXCEEDED": "WC_RETRY_EXC_ERR",
}
MASKS = {  # the rest have their field's name
    "qp_state": "STATE",
    "qp_access_flags": "ACCESS_FLAGS",
    "port_num": "PORT",
    "max_rd_atomic": "MAX_QP_RD_ATOMIC",
    "dest_qp_num": "DEST_QPN",
}
STATUSES = {
    "local length error": "LOC_LEN",
    "local queue pair error": "LOC_QP_OP",
    "local protection error": "LOC_PROT",
    "the queue pair was flushed after an error": "WR_FLUSH",
    "the peer's card found the request invalid": "REM_INV_REQ",
    "the peer's card denied access": "REM_ACCESS",
    "the peer's card failed": "REM_OP",
    "no answer from the peer's card": "RETRY_EXC",
    "the peer had no receive posted": "RNR_RETRY_EXC",
}
EVENTS = {
    "completion queue overrun": "CQ_ERR",
    "queue pair failed": "QP_FATAL",
    "device failed": "DEVICE_FATAL",
    "port went down": "PORT_ERR",
}


def test_every_constant_is_as_in_the_real_header(require_in_c):
    numbers = {name: n for name, n in vars(binding).items() if name.isupper() and type(n) is int}
    pairs = [(CONSTANTS[name], n) for name, n in numbers.items()]
    pairs += [(f"QP_{MASKS.get(f, f.upper())}", n) for f, n in binding._FIELD_MASKS.items()]
    pairs += [(f"WC_{STATUSES[text]}_ERR", n) for n, text in binding._STATUS_TEXT.items()]
    pairs += [(f"EVENT_{EVENTS[text]}", n) for n, text in device._EVENT_TEXT.items()]
    pairs += [("EVENT_DEVICE_FATAL", device._DEVICE_FATAL)]
    unnamed = sorted(device._FAULTS - set(device._EVENT_TEXT))
    pairs += zip(("EVENT_QP_REQ_ERR", "EVENT_QP_ACCESS_ERR"), unnamed, strict=True)
    for mtu in (256, 512, 1024, 2048, 4096):
        route = binding.Route(1, None, b"", 0, mtu, 0, 0, 0, VerbsConfig())
        _, (_, fields), _ = binding.transitions(route, 0, binding.Handle(0, 0))
        pairs.append((f"MTU_{mtu}", fields["path_mtu"]))
    require_in_c(f"IBV_{name} == {number}" for name, number in pairs)


async def write_and_read(near, far, size=KIB):
    async with far.expose(bytearray(size), "rw") as grant:
        await near.write(grant.remote, noise(size))
        assert await near.read(grant.remote) == noise(size)


def recorded(monkeypatch, owner, name):
    """A list of what that method returns from now on."""
    results, method = [], getattr(owner, name)

    def recording(*args):
        results.append(result := method(*args))
        return result

    monkeypatch.setattr(owner, name, recording)
    return results


@on_strict
@pytest.mark.parametrize("setting", [{}, {"relaxed_ordering": False}], ids=["default", "off"])
async def test_only_payload_has_relaxed_ordering(transport, join, monkeypatch, setting):
    def relaxed():
        return {bool(region.access & binding.RELAXED_ORDERING) for region in regions}

    regions = recorded(monkeypatch, strict_card.Context, "register")
    near, far = await join(verbs(**setting))
    assert relaxed() == {False}, "frames announce payload, so they must not overtake it"
    regions.clear()
    await write_and_read(near, far)
    await lend_everything(near).queue("q", memoryview).send(filled(noise(512 * KIB)))
    assert await far.queue("q", memoryview).recv() == noise(512 * KIB)
    assert len(regions) >= 5  # the grant, a source, a destination, the message and its block
    assert relaxed() == {not setting}


@on_verbs
async def test_a_buffer_is_pinned_apart_for_each_ordering(transport, join):
    buffer = aiordma.allocate(KIB)
    for seed, relaxed in enumerate((True, False, True)):
        near, far = await join(verbs(relaxed_ordering=not relaxed), verbs(relaxed_ordering=relaxed))
        async with far.expose(buffer, "w") as grant:
            await near.write(grant.remote, noise(KIB, seed))
        assert bytes(buffer) == noise(KIB, seed)
        assert near.statistics().paths[0].transferred_bytes == KIB
    accesses = sorted(each.payload_access for each in buffer._pins.regions)
    assert accesses == [0, binding.RELAXED_ORDERING]


@asynccontextmanager
async def stalled(monkeypatch, owner, name):
    """Calls of that method block until the block ends. It yields a list of their threads."""
    method, threads, released = getattr(owner, name), [], threading.Event()
    loops_thread = threading.get_ident()

    def slow(*args):
        threads.append(threading.get_ident())
        if threads[-1] != loops_thread:
            released.wait(PATIENCE)
        return method(*args)

    monkeypatch.setattr(owner, name, slow)
    try:
        with anyio.fail_after(PATIENCE):
            yield threads
    finally:
        released.set()
    assert loops_thread not in threads


@on_strict
@pytest.mark.parametrize(
    ("owner", "name"),
    [(strict_card.Context, "register"), (strict_card.Region, "close"), (strict_card.QP, "connect")],
    ids=["registering", "deregistering", "connecting"],
)
@pytest.mark.parametrize("during", ["connect", "expose", "write", "send"])
async def test_slow_calls_leave_the_loop_running(make_pair, monkeypatch, owner, name, during):
    async def connect():
        for conn in await make_pair():
            await conn.aclose()

    async def expose():
        async with far.expose(bytearray(KIB), "r") as grant:
            await near.read(grant.remote, pinned)

    async def send():
        await lend_everything(near).queue("q", memoryview).send(noise(512 * KIB))
        await far.queue("q", memoryview).recv()

    near, far = await make_pair()
    remote = (await far.expose(pinned := aiordma.allocate(KIB), "w")).remote
    calls = {"connect": connect, "expose": expose, "send": send}
    begin = anyio.Event()

    async def call():
        await begin.wait()
        await calls.get(during, lambda: near.write(remote, noise(KIB)))()

    async with background(call) as outcome:
        async with stalled(monkeypatch, owner, name) as threads:
            begin.set()
            await until(lambda: threads)
            await round_trip(near, far)
        assert await outcome() is None


@on_strict
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (strict_card.Context, "__init__"),
        (strict_card.Context, "register"),
        (strict_card.QP, "connect"),
    ],
    ids=["opening", "registering", "connecting"],
)
def test_a_loop_that_ends_during_a_slow_call_leaves_no_device_open(
    configure, monkeypatch, loop, owner, name
):
    entered, released, closed = (threading.Event() for _ in range(3))
    method, close = getattr(owner, name), strict_card.Context.close

    def slow(*args):
        entered.set()
        released.wait(PATIENCE)
        return method(*args)

    def closing(context):
        close(context)
        closed.set()

    async def main():
        async with aiordma.listen(port=0, config=configure()) as listener:
            async with background(
                lambda: aiordma.connect("127.0.0.1", listener.port, config=configure())
            ):
                with anyio.fail_after(PATIENCE):
                    await until(entered.is_set)

    monkeypatch.setattr(owner, name, slow)
    monkeypatch.setattr(strict_card.Context, "close", closing)
    run_on(loop, main)
    closed.clear()
    released.set()
    assert closed.wait(PATIENCE)


def queues_on(cq):
    return [qp for qp in cq.context.qps if qp.cq is cq]


def most_completions(cq):
    """A queue that is never used has one place, since a card takes no fewer."""
    return sum(depth for qp in queues_on(cq) for depth in (qp.sends, qp.recvs) if depth > 1)


@on_strict
@pytest.mark.parametrize("resizes", [True, False])
async def test_the_shared_completion_queue_never_overflows(transport, join, monkeypatch, resizes):
    def refuse(cq, depth):
        raise OSError(95, "Operation not supported")

    if not resizes:
        monkeypatch.setattr(strict_card.CQ, "resize", refuse)
    cqs, pairs = recorded(monkeypatch, strict_card.Context, "create_cq"), []
    largest = strict_card.Context.limits.max_cq_depth
    while (needed := sum(map(most_completions, cqs))) <= largest:
        assert len(cqs) <= 1 or not resizes
        pairs.append(await join(verbs(cq_depth=400)))
        await write_and_read(*pairs[-1])
        assert all(most_completions(cq) <= cq.depth for cq in cqs)
    assert len(cqs) == 2 if resizes else 2 < len(cqs) <= 2 * needed // cqs[0].depth
    for pair in pairs:
        await write_and_read(*pair)
    # A fault completes every request at once. The simulated device reports an overflow itself.
    for qp in [qp for cq in cqs for qp in queues_on(cq)]:
        qp.fail()
    with anyio.fail_after(PATIENCE):
        for conn in (conn for pair in pairs for conn in pair):
            await conn.wait_closed()
    assert not any(cq.dead for cq in cqs) and not cqs[0].context.cqs


@on_strict
async def test_closed_connections_give_back_their_room(make_pair, monkeypatch):
    cqs = recorded(monkeypatch, strict_card.Context, "create_cq")
    lasting, depths = await make_pair(), []
    for _ in range(6):
        await write_and_read(*(pair := await make_pair()))
        for conn in pair:
            await conn.aclose()
        await round_trip(*lasting)
        depths.append([cq.depth for cq in cqs])
    assert depths == [depths[0][:1]] * 6


def open_files():
    found = set()
    for path in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            found.add((int(path.name), os.readlink(path)))
    return found


@on_verbs
async def test_a_connection_takes_one_file_descriptor(transport, join, monkeypatch):
    simulated = recorded(monkeypatch, strict_card.Context, "create_qp")  # each has a socket
    await write_and_read(*(first := await join(verbs())))
    before = open_files()
    for _ in range(2):  # more than the first completion queue holds, unless it grows
        await write_and_read(*await join(verbs(cq_depth=400)))
    added = {fd for fd, _ in open_files() - before} - {qp.socket.fileno() for qp in simulated}
    assert len(added) == 4
    await write_and_read(*first)


@on_verbs
@pytest.mark.parametrize("call", ["write_pages", "read_pages"])
async def test_neighbouring_pages_merge_into_one_work_request(pair, call):
    (near, far), size = pair, 512
    here, there = aiordma.allocate(16 * size), aiordma.allocate(16 * size)
    remote = (await far.expose(there, "rw")).remote
    scheduler = near._session.link.direct.lanes.scheduler  # frames go too, whenever a timer says
    source, destination = (here, there) if call == "write_pages" else (there, here)

    async def work_requests(pages, local=here, remote=remote):
        memoryview(source)[:], memoryview(destination)[:] = noise(16 * size), bytes(16 * size)
        await round_trip(near, far)
        before = scheduler.posted
        await getattr(near, call)(remote, local, pages, size)
        for ours, theirs in pages:
            assert bytes(here)[ours * size :][:size] == bytes(there)[theirs * size :][:size]
        return scheduler.posted - before

    await work_requests([(0, 0)])  # opens the lanes
    rising = [(n, n + 3) for n in range(8)]
    assert await work_requests(rising) == 1
    assert await work_requests(rising[::-1]) == 1
    assert await work_requests(rising[:3] + rising[4:]) == 2
    assert await work_requests([(n, 2 * n) for n in range(8)]) == 8
    halves = [memoryview(here)[:999], memoryview(here)[999:]]
    assert await work_requests(rising, halves, [remote[:2000], remote[2000:]]) == 1
