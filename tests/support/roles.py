"""What peers in other processes do. `pipe.recv()` blocks a peer's loop until the test says go."""

import os
import resource
import time
import typing

import anyio

import aiordma
from aiordma import objects, pipeline

from .helpers import KIB, MIB, filled, noise


async def echo(conn, pipe):
    queue = conn.queue("q", bytes)
    async for message in queue:
        await queue.send(message)


async def block_then_echo(conn, pipe):
    conn.queue("q", bytes)
    pipe.send("blocked")
    pipe.recv()
    await echo(conn, pipe)


async def send_then_block(conn, pipe, sizes):
    for size in sizes:
        await conn.queue("q", bytes).send(noise(size))
    pipe.send("sent")
    pipe.recv()


async def block_in_the_middle_of_a_message(conn, pipe, size):
    queue = conn.queue("q", bytes)
    await queue.send(b"whole")
    await queue.recv()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(queue.send, noise(size))
        while queue.statistics().messages_sent < 2:
            await anyio.lowlevel.checkpoint()
        pipe.send("begun")
        pipe.recv()


async def expose_then_block(conn, pipe, size):
    buffer = aiordma.allocate(size)
    offers = conn.queue("offers", aiordma.RemoteBuffer)
    async with conn.expose(buffer, "rw") as grant:
        await offers.send(grant.remote)
        await grant.notified()
        pipe.send("blocked")
        pipe.recv()
        pipe.send(bytes(buffer) == noise(size))


async def write_late(conn, pipe, size):
    """Writes once, blocks, and writes again before its loop can have seen anything new."""
    remote = await conn.queue("offers", aiordma.RemoteBuffer).recv()
    source = filled(b"x" * size)
    await conn.write(remote, source)
    pipe.send("blocked")
    pipe.recv()
    try:
        await conn.write(remote, source)
    except aiordma.AccessError:
        pipe.send("refused")
    else:
        pipe.send("written")
    await echo(conn, pipe)


async def keep_transferring(conn, pipe, kind):
    remote = await conn.queue("offers", aiordma.RemoteBuffer).recv()
    local = filled(b"x" * len(remote))
    await getattr(conn, kind)(remote, local)
    pipe.send("running")
    try:
        while True:
            await getattr(conn, kind)(remote, local)
    except aiordma.AccessError:
        pipe.send("refused")


async def stop_in_the_middle_of_a_copy(conn, pipe):
    remote = await conn.queue("offers", aiordma.RemoteBuffer).recv()
    pipe.send(conn._session.link.direct._table.enter(0, remote._serial) == remote._serial)
    pipe.recv()


async def idle(conn, pipe, seconds, messages):
    queue = conn.queue("q", bytes)
    await queue.send(await queue.recv())
    wakeups, cpu = conn.statistics().wakeups, time.process_time()
    switches = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    with anyio.move_on_after(seconds):
        await queue.recv()
    switches = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - switches
    pipe.send((conn.statistics().wakeups - wakeups, switches, time.process_time() - cpu))
    for _ in range(messages):
        await queue.recv()
    pipe.send(conn.statistics().wakeups - wakeups)


async def fork_a_child(conn, pipe, lingers, config):
    from .processes import run_on

    queue = conn.queue("q", bytes)
    await queue.send(await queue.recv())
    shared = aiordma.allocate(KIB)
    grant = await conn.expose(shared, "rw")
    done, say_done = os.pipe()

    async def in_child():
        outcomes = []
        for call in (lambda: queue.send(b"from the child"), queue.recv, grant.notified):
            try:
                await call()
            except aiordma.ClosedError:
                outcomes.append("closed")
        await conn.aclose()
        conn.abort()
        async with aiordma.connect(*conn.peer_address, config=config) as own:
            await own.queue("q", bytes).send(b"its own")
        memoryview(shared)[:5] = b"child"
        pipe.send(outcomes)

    if os.fork() == 0:
        import threading

        thread = threading.Thread(target=run_on, args=("asyncio", in_child))
        thread.start()
        thread.join()
        os.write(say_done, b"!")
        if lingers:
            pipe.poll(None)
        os._exit(0)
    await anyio.wait_readable(done)
    await conn.queue("offers", aiordma.RemoteBuffer).send(grant.remote)
    await echo(conn, pipe)


async def as_a_user_with_8_mib_to_lock(conn, pipe, size, config):
    import structlog.testing

    def pinned():
        with open("/proc/self/status") as status:
            return status.read().partition("VmPin:")[2].split()[0]

    await anyio.to_thread.run_sync(int)  # imports what threads need while the files can be read
    await conn.aclose()  # the kernel refuses a device that was opened under another user
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (8 * MIB, 8 * MIB))
    if os.getuid() == 0:
        os.setuid(65534)
    async with aiordma.connect(*conn.peer_address, config=config) as conn:
        remote = await conn.queue("offers", aiordma.RemoteBuffer).recv()
        before, buffer = pinned(), filled(noise(size))
        try:
            await buffer.pin()
        except aiordma.RegistrationError as error:
            pipe.send(str(error))
        with structlog.testing.capture_logs() as logs:
            await conn.write(remote, memoryview(buffer)[: len(remote)])
            await conn.write(remote, memoryview(buffer)[:KIB], notify=1)
        pipe.send(([entry for entry in logs if entry["log_level"] == "warning"], before, pinned()))


async def put_for_ever(conn, pipe):
    async def pieces():
        yield b"new"
        pipe.send("begun")
        while True:
            yield b"more"

    await objects.ObjectClient(conn).put("k", pieces())


async def serve_folder(conn, pipe, folder):
    await objects.ObjectService(objects.DirectoryStore(folder))(conn)


async def get_but_block(conn, pipe, size):
    """Blocks its loop once the server has been told where to write."""
    into = bytearray(size)
    async with objects.ObjectClient(conn).open("k") as reader, anyio.create_task_group() as tasks:
        tasks.start_soon(reader.readinto, into)
        while conn.statistics().messages_sent < 2:
            await anyio.lowlevel.checkpoint()
        pipe.send("blocked")
        pipe.recv()
    pipe.send(into == noise(size))


async def be_a_stuck_stage(conn, pipe, config):
    def start():
        return lambda item: (pipe.send("running"), pipe.recv())

    async with aiordma.serve(pipeline.Stage(start, int), port=0, config=config) as server:
        pipe.send(server.port)
        await server.serve_forever()


async def report_under_a_memory_cap(conn, pipe):
    """Tells what each `recv` gave, with room for only 128 MiB more."""
    with open("/proc/self/statm") as pages:
        cap = int(pages.read().split()[0]) * resource.getpagesize() + 128 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    queue = conn.queue("q", typing.Any)
    pipe.send("capped")
    while conn.is_connected:
        try:
            outcome = await queue.recv()
        except aiordma.Error as error:
            outcome = error
        pipe.send((type(outcome).__name__, str(outcome)))
