"""The two halves of vLLM's connector, driven as its engine does. tests/vllm has the real one."""

import copy
import itertools
import json
import time
from types import SimpleNamespace
from unittest import mock

import pytest

import aiordma
from aiordma import sync
from aiordma._connection import keeping
from aiordma._lending import Borrower, lender
from aiordma.vllm import _loaded_weights

BLOCK, BLOCKS, LAYERS, WIDTH = 4, 16, 3, 8
PROMPT = list(range(10))
numbers = itertools.count()


def request(params, prompt=PROMPT, **fields):
    plain = {"prompt_embeds": None, "lora_request": None, "cache_salt": None, "mm_features": []}
    plain |= {"skip_reading_prefix_cache": False, "num_computed_tokens": len(prompt)}
    plain |= {"abort_immediately": False}
    plain |= {"request_id": f"request {next(numbers)}", "prompt_token_ids": prompt}
    return SimpleNamespace(kv_transfer_params=params, **plain | fields)


def image(offset):
    return SimpleNamespace(identifier="image", mm_position=SimpleNamespace(offset=offset))


def adapter(path):
    return SimpleNamespace(lora_name="name", lora_path=path)


class Server:
    def __init__(self, layout="apart", blocks=BLOCKS, is_updatable=False):
        import torch

        from aiordma.vllm._cache import Cache
        from aiordma.vllm._scheduler_side import SchedulerSide
        from aiordma.vllm._worker_side import WorkerSide

        self.layers = {
            "apart": lambda: [torch.rand(blocks, BLOCK, WIDTH) for _ in range(LAYERS)],
            "with gaps": lambda: torch.rand(LAYERS, blocks + 3, BLOCK, WIDTH)[:, 1:-2],
            "interleaved": lambda: torch.rand(blocks, LAYERS, BLOCK, WIDTH).transpose(0, 1),
        }[layout]()
        self.cache = Cache({f"layer {n}": layer for n, layer in enumerate(self.layers)}, blocks)
        self.scheduler = SchedulerSide(BLOCK, 60, is_updatable)
        self.worker, self.updates = WorkerSide(self.cache, {}, 0, 60), {}
        self.address = sync.submit(self.worker.lender.listen, "127.0.0.1").result()
        self.scheduler.ranks = [self.address]
        self.lent, self.loaded, self.failed = set(), set(), set()

    def step(self, *finished):
        with mock.patch.object(_loaded_weights, "_updates", self.updates):
            self.worker.begin_step(step := self.scheduler.take_step())
        self.worker.start_loads(step)
        news = self.worker.ended({each.request_id for each in finished})
        for known, new in zip((self.lent, self.loaded, self.failed), news, strict=True):
            assert not known & new
            known |= new
        if verdicts := self.worker.verdicts():
            self.scheduler.compared(verdicts)

    def update(self, version, is_whole=True):
        with mock.patch.object(_loaded_weights, "_updates", self.updates):
            _loaded_weights.update_began("model", version)
            if is_whole:
                _loaded_weights.update_succeeded("model", version, "digest")

    def run_until(self, condition):
        deadline = time.monotonic() + 60
        while self.step() or not condition():
            assert time.monotonic() < deadline
            time.sleep(0.001)

    def prefill(self, blocks, prompt=PROMPT, **fields):
        self.scheduler.admit(done := request({"do_remote_decode": True}, prompt, **fields))
        self.step()
        params = self.scheduler.finished(done, blocks, is_complete=True)
        self.step(done)
        return json.loads(json.dumps(params))

    def load(self, admitted, blocks, cached=0):
        """How many tokens came from prefill, or None if the load failed."""
        self.run_until(lambda: self.scheduler.tokens_to_load(admitted, cached) is not None)
        tokens = self.scheduler.tokens_to_load(admitted, cached)
        self.scheduler.allocated(admitted, SimpleNamespace(get_block_ids=lambda: [blocks]), tokens)
        self.run_until(lambda: not tokens or admitted.request_id in self.loaded)
        return None if admitted.request_id in self.failed else tokens

    def decode(self, params, blocks=(0, 1, 2), cached=0, **fields):
        self.scheduler.admit(admitted := request(params, **fields))
        return self.load(admitted, list(blocks), cached)

    def contents(self, blocks=range(BLOCKS)):
        return [[layer[block].tolist() for layer in self.layers] for block in blocks]


@pytest.fixture
def start():
    servers = []
    yield lambda *arguments: servers.append(Server(*arguments)) or servers[-1]
    for server in servers:
        server.worker.close()


@pytest.fixture
def dials(monkeypatch):
    dialled, connect = [], aiordma.connect

    def counted(*address, **options):
        dialled.append(address)
        return connect(*address, **options)

    monkeypatch.setattr(keeping, "connect", counted)
    return dialled


@pytest.mark.parametrize("layout", ["apart", "with gaps", "interleaved"])
def test_a_ticket_reaches_only_its_own_blocks_of_the_tensors(start, layout):
    async def readable_pages():
        borrower, size, found = Borrower(60), prefill.cache.page_size, set()
        async with borrower.borrow(prefill.address, params["aiordma"]["ticket"]) as loan:
            for start in range(0, len(loan.remote), size):
                try:
                    found.add(bytes(await loan.conn.read(loan.remote[start : start + size])))
                except aiordma.AccessError:
                    continue
        await borrower.aclose()
        return found

    prefill, decode = start(layout), start(layout, BLOCKS + 5)
    params = prefill.prefill(lent := [15, 0, 7])
    own = {layer[block].numpy().tobytes() for layer in prefill.layers for block in lent}
    assert sync.submit(readable_pages).result() == own
    expected = decode.contents()
    expected[9], expected[2] = prefill.contents(lent[1:])
    assert decode.decode(params, [5, 9, 2], cached=BLOCK) == len(PROMPT) - BLOCK
    assert decode.contents() == expected
    prefill.run_until(lambda: prefill.lent)


def test_edited_or_malformed_params_dial_nobody_and_touch_no_tensors(start, dials, logs):
    prefill, other, decode = start(), start(), start()
    params, before = prefill.prefill([1, 2, 3]), decode.contents()
    signed, of_another = params["aiordma"], other.prefill([4, 5, 6], PROMPT[::-1])["aiordma"]
    edits = [{name: of_another[name]} for name in ("ranks", "ticket", "prompt", "signature")]
    edits += [{"ranks": signed["ranks"] * 1024}, {"tokens": 4}, {"lease": 86_400}]
    odd = None, [], {}, True, -1, 1 << 70, float("nan"), "", "\ud800", "\x1b[2J\n", [[]], [{}]
    edits += [{name: value} for name in signed for value in odd]
    edits += [{"ranks": [signed["ranks"][0] | {name: x}]} for name in ("run", "port") for x in odd]
    for handover in (*odd, *(signed | edit for edit in edits)):
        assert decode.decode(params | {"aiordma": handover}, request_id="\x1b[2J") == 0
        (warning,) = logs()
        assert (warning["reason"] + warning["request"]).isprintable()
    for value in odd:
        decode.scheduler.admit(admitted := request(copy.copy(value)))
        assert decode.load(admitted, [0, 1, 2]) == 0
        assert decode.scheduler.finished(admitted, [0, 1, 2], is_complete=True) is None
    assert (dials, decode.contents()) == ([], before)
    assert decode.decode(params | {"aiordma": signed | {"lease": 60}}) == len(PROMPT)
    assert len(dials) == 1


def test_tensors_of_a_server_with_another_secret_are_not_loaded(start, monkeypatch, dials, logs):
    monkeypatch.setenv("AIORDMA_SECRET", "the stranger's")
    params = start().prefill([1, 2, 3])
    monkeypatch.setenv("AIORDMA_SECRET", "the deployment's")
    assert (start().decode(params), dials) == (0, [])
    (warning,) = logs()
    assert "another secret" in warning["reason"] and "AIORDMA_SECRET" in warning["reason"]
    assert "deployment" not in str(warning) and "stranger" not in str(params)


def test_params_replayed_with_another_prompt_load_no_tensors_and_free_the_loan(start, logs):
    prefill, decode = start(), start()
    first = {"cache_salt": "salt", "lora_request": adapter("/a"), "mm_features": [image(1)]}
    changes = [{"prompt": PROMPT[::-1]}, {"prompt": PROMPT[:8]}, {"cache_salt": "\ud800"}]
    changes += [{"lora_request": adapter("/b")}, {"mm_features": [image(2)]}, {"mm_features": []}]
    for count, change in enumerate(changes, 1):
        assert decode.decode(prefill.prefill([1, 2, 3], **first), **first | change) == 0
        assert "another prompt" in logs()[0]["reason"]
        prefill.run_until(lambda count=count: len(prefill.lent) == count)
    assert decode.decode(prefill.prefill([1, 2, 3]), prompt=[0], abort_immediately=True) == 0
    assert not logs()
    prefill.run_until(lambda: len(prefill.lent) > len(changes))
    longer = first | {"prompt": PROMPT * 2, "mm_features": [image(1), image(12)]}
    assert decode.decode(prefill.prefill([1, 2, 3], **first), range(5), **longer) == len(PROMPT)


def test_with_no_secret_a_forged_handover_still_loads_no_other_tensors(
    start, monkeypatch, dials, logs
):
    monkeypatch.setenv("AIORDMA_INSECURE", "1")
    prefill, decode = start(), start()
    params, signer = prefill.prefill([1, 2, 3], PROMPT[::-1]), prefill.scheduler._signer
    forged = signer.verify(params["aiordma"])
    forged.prompt = signer.digest(request(None), len(PROMPT))
    forged.ranks += [start().address] * 1000
    before = decode.contents()
    assert decode.decode(params | {"aiordma": signer.sign(forged)}) is None
    assert "another prompt" in logs("error")[0]["reason"]
    prefill.run_until(lambda: prefill.lent)
    assert (len(dials), decode.contents()) == (1, before)


def test_each_of_a_requests_samples_gets_the_tensors_and_a_later_replay_does_not(start, logs):
    prefill, decode = start(), start()
    params = prefill.prefill([1, 2, 3])
    samples = [request(params) for _ in range(3)]
    for sample in samples:
        decode.scheduler.admit(sample)
    decode.step(samples.pop())  # which was aborted
    for sample, blocks in zip(samples, ([4, 5, 6], [7, 8, 9]), strict=True):
        assert decode.load(sample, blocks) == len(PROMPT)
        assert decode.contents(blocks) == prefill.contents([1, 2, 3])
    prefill.run_until(lambda: prefill.lent)
    assert decode.decode(params) is None
    assert "no longer holds" in logs("error")[0]["reason"]


def test_tensors_that_other_weights_computed_are_not_loaded(start, logs):
    def loads(source, target):
        tokens = target.decode(source.prefill([1, 2, 3]))
        assert [each["reason"][-13:] for each in logs()] == ([] if tokens else ["other weights"])
        return tokens

    fixed, first, second = start(), *(start("apart", BLOCKS, True) for _ in range(2))
    assert loads(fixed, first)
    first.update(1)
    assert [loads(fixed, first), loads(first, fixed), loads(first, second)] == [0, 0, 0]
    second.update(1)
    assert loads(first, second)
    for server in (first, second):
        server.update(2, is_whole=False)
    assert loads(first, second) == 0
    first.run_until(lambda: len(first.lent) == 4)


def test_an_update_while_a_request_waits_for_blocks_fails_the_load_of_its_tensors(start, logs):
    prefill, decode = start(), start("apart", BLOCKS, True)
    decode.scheduler.admit(waiting := request(prefill.prefill([1, 2, 3])))
    decode.run_until(lambda: decode.scheduler.tokens_to_load(waiting, 0))
    decode.update(1)
    assert decode.load(waiting, [0, 1, 2]) is None
    assert "has its checkpoint, and this one version 1" in logs("error")[0]["reason"]


def test_tensors_of_ten_times_the_blocks_are_still_one_grant_of_a_part_a_layer(start, monkeypatch):
    async def expose(*arguments):
        grant = await real_expose(*arguments)
        parts.append(grant._loan.layout.count)
        return grant

    real_expose, parts = lender.addons.expose_for_reading, []
    monkeypatch.setattr(lender.addons, "expose_for_reading", expose)
    prefill, decode = start("apart", 1000), start("apart", 1000)
    for count in (50, 500):
        scattered, prompt = list(range(0, 2 * count, 2)), [1] * count * BLOCK
        params = prefill.prefill(scattered, prompt)
        assert decode.decode(params, range(count), prompt=prompt) == len(prompt)
        assert decode.contents(range(count)) == prefill.contents(scattered)
        assert len(json.dumps(params)) < 500
    assert parts == [LAYERS, LAYERS]
