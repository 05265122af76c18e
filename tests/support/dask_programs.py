"""What the Dask tests run, each in a process and a network namespace of its own.

Nothing here imports aiordma, since users need not.
"""

import asyncio
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import tracemalloc

import dask
import distributed
import numpy as np
from distributed.comm import CommClosedError, connect, listen

QUIET = {"dashboard_address": None, "protocol": "aiordma://", "threads_per_worker": 1}


def transports(dask_worker):
    return {comm.extra_info["transport"] for comm in dask_worker._comms}


def shuffle(client, size):
    import dask.array as da

    data = np.random.default_rng(0).random((size, size))
    rows = da.from_array(data, chunks=(size // 8, size)) * 2
    return rows.rechunk((size, size // 8), method="p2p").cumsum(0), (data * 2).cumsum(0)


def cluster(transport):
    with distributed.LocalCluster(n_workers=3, **QUIET) as local, local.get_client() as client:
        assert client.scheduler.address.startswith("aiordma://")
        result, expected = shuffle(client, 1600)
        assert np.array_equal(result.compute(), expected)
        assert set.union(*client.run(transports).values()) == {transport}

        def stall(block):
            distributed.Queue("pids").put(os.getpid())
            distributed.Event("go").wait()
            return block

        running = client.compute(result.map_blocks(stall, meta=expected[:0]))
        os.kill(distributed.Queue("pids").get(), signal.SIGKILL)
        distributed.Event("go").set()
        assert np.array_equal(running.result(), expected)


def commands(transport):
    dask, address = [sys.executable, "-m", "dask"], "aiordma://127.0.0.1:8786"
    scheduler = subprocess.Popen([*dask, "scheduler", "--protocol", "aiordma", "--no-dashboard"])
    worker = subprocess.Popen([*dask, "worker", address, "--no-dashboard"])
    try:
        with distributed.Client(address, timeout=120) as client:
            assert client.submit(sum, [1, 2]).result() == 3
            assert list(client.run(transports).values()) == [{transport}]
    finally:
        for process in (worker, scheduler):
            process.send_signal(signal.SIGINT)
            assert process.wait() == 0


async def small_run(transport):
    """In one process, for an emulated machine."""
    async with (
        distributed.Scheduler(protocol="aiordma", host="127.0.0.1", dashboard_address=":0") as s,
        distributed.Worker(s.address) as a,
        distributed.Worker(s.address) as b,
        distributed.Client(s.address, asynchronous=True, timeout=120) as client,
    ):
        made = client.submit(np.arange, 100_000, workers=[a.address])
        assert await client.submit(np.sum, made, workers=[b.address]) == 4_999_950_000
        assert transports(a) == {transport}


async def fails(kind, awaitable):
    try:
        await awaitable
    except kind as error:
        return str(error)
    raise AssertionError(f"no {kind.__name__}")


async def contract(transport):
    accepted = asyncio.Queue()

    async def pair():
        return await connect(listener.contact_address), await accepted.get()

    async with listen("aiordma://:0", accepted.put, default_host="192.0.2.1") as everywhere:
        assert everywhere.contact_address.startswith("aiordma://192.0.2.1:")
    async with listen("aiordma://127.0.0.1:0", accepted.put) as listener:
        near, far = await pair()
        arrays = [np.arange(size, dtype="u1") for size in (0, 9, 5000, 70 << 20)]
        await near.write({"x": [distributed.protocol.to_serialize(each) for each in arrays]})
        await near.close()
        assert near.closed() and not far.closed()
        await fails(CommClosedError, far.write("must not drop what has arrived"))
        for sent, arrived in zip(arrays, (await far.read())["x"], strict=True):
            assert np.array_equal(sent, arrived) and arrived.flags.writeable
        assert far._conn.statistics().messages_received == 4, "a frame is one message"
        for comm in (far, near):
            await fails(CommClosedError, comm.read())
            await fails(CommClosedError, comm.write("late"))

        near, far = await pair()
        threading.Thread(target=near.abort).start()
        await fails(CommClosedError, far.read())
        near, far = await pair()
        del near
        gc.collect()
        await fails(CommClosedError, far.read())

        pairs = [await pair() for _ in range(512)]
        await pairs[0][0].write("the first still works")
        assert await pairs[0][1].read() == "the first still works"
        await asyncio.gather(*(comm.close() for both in pairs for comm in both))

        secure = connect(listener.contact_address, require_encryption=True)
        assert "require encryption" in await fails(RuntimeError, secure)
        os.environ["AIORDMA_SECRET"] = "not to be shown"
        refusal = await fails(OSError, connect(listener.contact_address, timeout=999))
        assert "AIORDMA_SECRET" in refusal and "not to be shown" not in refusal
        print(refusal, vars(listener), vars(far))  # for the test to search for the user's secret
    assert "Timed out" in await fails(OSError, connect(listener.contact_address, timeout=0.05))
    secure = distributed.Scheduler(protocol="aiordma", security=distributed.Security.temporary())
    assert "failed to start" in await fails(RuntimeError, secure.start())


async def small_arrays(transport):
    accepted = asyncio.Queue()
    async with listen("aiordma://127.0.0.1:0", accepted.put) as listener:
        near, far = await connect(listener.contact_address), await accepted.get()

        async def carry(arrays):
            await near.write([distributed.protocol.to_serialize(each) for each in arrays])
            return await far.read()

        sizes = [1, 3, 511, 512, 513, 5000, 20_000]
        for size, array in zip(sizes, await carry(map(np.arange, sizes)), strict=True):
            assert np.array_equal(array, np.arange(size)) and array.flags.writeable
            assert array.ctypes.data % 16 == 0, size
        tracemalloc.start()
        arrays = await carry(np.full(500, number, "f8") for number in range(2000))
        assert all(array.flags.aligned and array[-1] == n for n, array in enumerate(arrays))
        kept = arrays[1000]
        del arrays
        await carry([])  # so that nothing of Dask's still holds the message
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 2 << 20 and kept[0] == 1000
        await asyncio.gather(near.close(), far.close())


async def blocked_loops(transport):
    """A relay that passes nothing on is, to each end, a peer whose loop is blocked."""
    accepted, dropped, flowing = asyncio.Queue(), asyncio.Queue(), asyncio.Event()

    async def pump(reader, writer):
        try:
            while data := await reader.read(65536):
                writer.write(data)
        except ConnectionError:
            pass
        writer.close()

    async def relay(reader, writer):
        if flowing.is_set():
            back, on = await asyncio.open_connection(*listener.get_host_port())
            await asyncio.gather(pump(reader, on), pump(back, writer))
        elif await reader.read():  # a handshake that was given up, and not a probe
            dropped.put_nowait(None)
        writer.close()

    dask.config.set({"distributed.comm.timeouts.connect": "1s"})
    async with (
        asyncio.timeout(120),
        listen("aiordma://127.0.0.1:0", accepted.put) as listener,
        await asyncio.start_server(relay, "127.0.0.1", 0) as server,
    ):
        address = f"aiordma://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        dialling = asyncio.ensure_future(connect(address))
        for _ in range(2):
            await dropped.get()
            assert not dialling.done(), dialling.exception()
        flowing.set()
        near, far = await dialling, await accepted.get()
        await near.write("at last")
        assert await far.read() == "at last" and near.extra_info == {"transport": transport}
        await asyncio.gather(near.close(), far.close())

        # The wait ends when it is cancelled, or when the port closes.
        flowing.clear()
        dialling = asyncio.ensure_future(connect(address))
        await dropped.get()
        dialling.cancel()
        await fails(asyncio.CancelledError, dialling)
        dialling = asyncio.ensure_future(connect(address))
        await dropped.get()
        server.close()
        await fails(OSError, dialling)

    with dask.config.set({"distributed.comm.timeouts.connect": "5 minutes"}):
        assert listen("aiordma://127.0.0.1:0", accepted.put)._config.connect_timeout == 300
    os.environ["AIORDMA_CONNECT_TIMEOUT"] = "50ms"
    assert listen("aiordma://127.0.0.1:0", accepted.put)._config.connect_timeout == 0.05
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"aiordma://127.0.0.1:{silent.getsockname()[1]}"
        assert "Timed out" in await fails(OSError, connect(address))


if __name__ == "__main__":
    if asyncio.iscoroutine(outcome := globals()[sys.argv[1]](os.environ["AIORDMA_TRANSPORTS"])):
        asyncio.run(outcome)
