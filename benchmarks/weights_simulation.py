"""The publisher's routing code, under a simulated clock. No byte moves.

Each link carries 400 Gb/s each way, which a source's readers share. A reader stays a chunk behind
its source, and loses `DIALLING` when it gets another. One replica in twenty fails at a random
moment: half are killed, which the publisher sees at once, and half freeze, which it must find out.
"""

import random
from collections import Counter

from aiordma.weights._chain import SILENT_SECONDS, TICK_SECONDS, Chain, Member, Pace, linger_seconds
from aiordma.weights._plan import chunk_bytes

from .report import show

TITLE = "weights, simulated: 1 TB to 1,000 replicas at 400 Gb/s"
BYTES, REPLICAS, BYTES_A_SECOND = 10**12, 1000, 50e9
ONE_COPY = BYTES / BYTES_A_SECOND
CHUNKS = -(-BYTES // chunk_bytes("verbs", BYTES))
STEP, DIALLING, HEARTBEAT = 0.01, 0.1, 0.2


class _Replica(Member):
    def __init__(self) -> None:
        super().__init__(CHUNKS, True, lambda: None)
        self.progress = 0.0  # in chunks; it runs on past the end, so that readers end later
        self.reads_from: Member | None = None
        self.paused_until = 0.0
        self.fails_at = self.finished_at = float("inf")
        self.freezes = False

    def advance(self, now: float, readers: Counter[Member | None]) -> None:
        if self.source is not self.reads_from and self.progress < CHUNKS:
            self.reads_from, self.paused_until = self.source, now + DIALLING
        if now >= self.paused_until:
            sharing = readers[self.source] if self.progress < CHUNKS else 1
            most = self.progress + CHUNKS / ONE_COPY * STEP / sharing
            if isinstance(self.source, _Replica) and self.progress < CHUNKS:
                most = min(most, self.source.progress - 1)
            self.progress = max(self.progress, most)
        if self.progress >= CHUNKS:
            self.finished_at = min(self.finished_at, now)


def simulate(seed: int, failing: int) -> float:
    """The seconds until the last replica that does not fail has every byte."""
    chance, chain = random.Random(seed), Chain(Pace())
    replicas = [_Replica() for _ in range(REPLICAS)]
    for number, replica in enumerate(chance.sample(replicas, failing)):
        replica.fails_at, replica.freezes = chance.uniform(0, ONE_COPY), number % 2 == 0
    for replica in replicas:
        chain.join(replica)
    sound = [replica for replica in replicas if replica.fails_at == float("inf")]
    for step in range(1, round(10 * ONE_COPY / STEP)):
        now, members = step * STEP, [x for x in chain.members if isinstance(x, _Replica)]
        readers = Counter(x.source for x in members if x.progress < CHUNKS and now < x.fails_at)
        for replica in members:
            if now >= replica.fails_at:
                if not replica.freezes:
                    chain.leave(replica)
                elif now >= replica.fails_at + 1.125 * SILENT_SECONDS and not replica.is_silent:
                    chain.fell_silent(replica)  # a stall is noticed a little late
                continue
            replica.advance(now, readers)
            if step % round(HEARTBEAT / STEP) == 0 or replica.finished_at == now:
                chain.heard(replica, min(int(replica.progress), CHUNKS))
            waited = now - replica.finished_at
            if waited > (linger_seconds(now) if replica.has_readers else 0):
                chain.leave(replica)
        if step % round(TICK_SECONDS / STEP) == 0:
            chain.tick(now)
        if all(replica.finished_at <= now for replica in sound):
            return now
    raise RuntimeError("some replicas never finished")


def report(rounds: int) -> None:
    samples = {
        "one in twenty failing": [simulate(seed, REPLICAS // 20) for seed in range(rounds)],
        "none failing": [simulate(0, 0)] * rounds,
        "one copy": [ONE_COPY] * rounds,
    }
    show(TITLE, "s", samples)
