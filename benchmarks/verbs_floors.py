"""What RDMA costs without aiordma: a bare loop on the binding itself, and perftest."""

import asyncio
import subprocess
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import aiordma
from aiordma._base.raw import map_memory
from aiordma._rdma import binding
from aiordma._transports.verbs import path
from aiordma._transports.verbs.setup import Survey

from .contenders import Wakeup
from .harness import Channel, Job, Side


@asynccontextmanager
async def bare_loop(side: Side, size: int) -> AsyncIterator[Channel]:
    """One inline write with an immediate, and one sleep on the channel, for each message.

    aiordma's adapter only sets it up. The loop calls the binding, with requests made in advance.
    """
    config = aiordma.Config()
    survey = Survey(config.verbs, "")
    end = survey.endpoints[0]
    device = survey.devices[end.device]
    memory = map_memory(4096)
    region = device.context.register(memory._address, 4096, 7)
    cq = device.context.create_cq(256)
    qp = device.context.create_qp(cq, 128, 128, 128)
    number, address, rkey = side.swap((qp.number, memory._address, region.rkey))
    qp.connect(path.route(end, end, config), 0, binding.Handle(number, 0))
    qp.post_recvs(0, 64)
    cq.arm()
    side.swap()
    raw_qp, raw_cq, channel = qp._raw, cq.raw, cq._channel
    opcode, flags = binding.WRITE_WITH_IMM, (binding.INLINE | binding.SIGNALED, binding.INLINE)
    if device.binding == "pyverbs":
        from pyverbs.wr import SGE, SendWR

        source = [SGE(memory._address, size, region.lkey)]
        sends = [SendWR(1, opcode, 1, 0, source, flag) for flag in flags]
        for request in sends:
            request.set_wr_rdma(rkey, address)
        receive, event_arguments = qp._recv, (raw_cq,)

        def poll() -> list:
            return raw_cq.poll(16)[1]
    else:
        from ibverbs import SGE, RecvWR, SendWR

        source = [SGE(memory._address, size, region.lkey)]
        sends = [SendWR(1, source, opcode, flag, address, rkey) for flag in flags]
        receive, event_arguments = RecvWR(0, []), ()

        def poll() -> list:
            return raw_cq.poll(16)

    def readable() -> bool:
        channel.get_cq_event(*event_arguments)
        raw_cq.ack_events(1)
        completions = poll()
        raw_cq.req_notify()
        arrived = any(done.wr_id == 0 for done in completions + poll())
        if arrived:
            raw_qp.post_recv(receive)
        return arrived

    sent = 0

    async def send(message: object) -> None:
        nonlocal sent
        sent += 1
        raw_qp.post_send(sends[sent % 32 != 0])

    yield Channel(send, Wakeup(cq.fd, readable).wait, None)
    await asyncio.to_thread(side.swap)


def _between_processes(
    arguments: list[str], gid_option: str, figure: Callable[[str], float]
) -> Job:
    async def job(side: Side) -> float:
        end = Survey(aiordma.Config().verbs, "").endpoints[0]
        command = [*arguments, "-d", end.device, gid_option, str(end.gid_index or 0)]
        if not side.leads:
            subprocess.run(command, check=True, capture_output=True)
            return 0
        for _ in range(40):  # until the other side listens
            time.sleep(0.5)
            client = subprocess.run([*command, "127.0.0.1"], capture_output=True, text=True)
            if client.returncode == 0:
                return figure(client.stdout)
        raise RuntimeError(client.stderr)

    return job


def perftest(program: str, size: int, count: int) -> Job:
    """Its average bandwidth in GB/s, with its own default depth."""
    arguments = f"{program} -F -s {size} -n {count} --report_gbits --output=bandwidth"
    return _between_processes(arguments.split(), "-x", lambda text: float(text.split()[-1]) / 8)


def pingpong(size: int, count: int) -> Job:
    """Its mean round trip in microseconds, sleeping on the completion channel."""
    arguments = f"ibv_rc_pingpong -e -s {size} -n {count}"
    return _between_processes(arguments.split(), "-g", lambda text: float(text.split()[-2]))
