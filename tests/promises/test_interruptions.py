"""An exception at each line of the library in turn. The connection may break; no promise may."""

import zlib

import pytest

import aiordma

from ..conftest import LOOPS
from ..support import interrupted_programs as programs
from ..support.bulk import on_loop
from ..support.helpers import SLOW
from ..support.processes import in_child
from ..support.tracing import at_each_line

pytestmark = pytest.mark.anyio


@pytest.fixture
def run(request, transport, loop_name, monkeypatch):
    """In a child, since an interruption may leak what the library was making or destroying."""
    monkeypatch.setenv("AIORDMA_TRANSPORTS", transport)
    turn = zlib.crc32(request.node.originalname.encode())  # so no loop always has the same lines
    if SLOW:
        monkeypatch.setenv("AIORDMA_TEST_LINES", f"{turn % 60}/60")
    elif not request.config.option.whole_matrix:
        share = (turn + list(LOOPS).index(loop_name)) % len(LOOPS)
        monkeypatch.setenv("AIORDMA_TEST_LINES", f"{share}/{len(LOOPS)}")
    return lambda program, *arguments: in_child(loop_name, program, at_each_line, *arguments)


async def test_messages_arrive_whole_once_and_in_order(run):
    await run(programs.messages)


@pytest.mark.transports("shm", "tcp")
async def test_an_ordinary_exception_is_not_taken_for_the_librarys_own(run, monkeypatch):
    """A handler of SIGALRM often raises `TimeoutError`, which is an `OSError` too."""
    monkeypatch.setenv("AIORDMA_TEST_ALARM", "1")
    await run(programs.crowd)


@pytest.mark.transports("shm", "strict")
async def test_what_is_received_into_memory_is_whole(run):
    await run(programs.receiving_into)


async def test_many_senders_and_receivers_all_end(run):
    await run(programs.crowd)


@pytest.mark.transports("shm")
async def test_a_full_listener_forgets_a_client_that_was_interrupted(run):
    await run(programs.full_listener)


@pytest.mark.parametrize("make", [aiordma.allocate, bytearray])
async def test_transfers_and_their_tags_stay_true(run, make):
    await run(programs.transfers, make)


@on_loop("trio")
@pytest.mark.transports("tcp")
async def test_transfers_over_several_sockets_stay_true(run):
    await run(programs.bulk)


@pytest.mark.parametrize("make", [aiordma.allocate, bytearray])
async def test_leaving_a_grants_block_always_ends_the_peers_access(run, make):
    await run(programs.revoking, make)


@pytest.mark.transports("strict")
async def test_an_interrupted_ending_harms_no_later_connection(run):
    await run(programs.ending)


@pytest.mark.transports("shm")
async def test_an_interrupted_dial_harms_no_later_connection(run, port):
    await run(programs.dialling, port)


@pytest.mark.long
@pytest.mark.transports("shm", "tcp", "strict")
async def test_an_interrupted_handshake_harms_no_later_connection(run):
    await run(programs.dialling)


@pytest.mark.transports("shm", "tcp")
async def test_each_call_gets_its_own_reply_or_an_error(run):
    await run(programs.calls)


@pytest.mark.transports("shm")
async def test_each_run_gets_its_own_output_or_an_error(run):
    await run(programs.runs)
