"""Prefill on one server and decode on another. The last test kills one, so they run in order."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from .servers import BLOCK, LEASE, MODEL, Server, running, until

TEXT = "The lighthouse keeper counted {} ships that winter, and wrote each one's name in a book. "
numbers = itertools.count(100)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with running(*(Server(tmp_path_factory.mktemp("server"), MODEL) for _ in "pd")) as servers:
        yield servers


@pytest.fixture(scope="module")
def prompt():
    """Makes that many tokens, whose first block is like no other's."""
    encode = transformers.AutoTokenizer.from_pretrained(MODEL).encode
    return lambda length: encode(f"{(n := next(numbers))}. " + TEXT.format(n) * 20)[:length]


def both_free(*servers):
    until(lambda: not any(server.holds_blocks() for server in servers), LEASE + 10)


def test_decode_gives_one_servers_text_without_computing_the_prompt(servers, prompt):
    prefill, decode = servers
    prompts = [prompt(length) for length in (2, 9, BLOCK, BLOCK + 1, 3 * BLOCK, 150, 300)]
    with ThreadPoolExecutor(len(prompts)) as threads:
        expected = list(threads.map(prefill.alone, prompts))
        assert list(threads.map(lambda p: decode.text(p, prefill.prefill(p)), prompts)) == expected
    until(lambda: decode.metric("external_prefix_cache_hits_total") == sum(map(len, prompts)))
    both_free(prefill, decode)
    assert "load failed" not in decode.log.read_text()
    assert "ran out" not in prefill.log.read_text()


def test_a_prefix_that_decode_has_is_not_sent(servers, prompt):
    prefill, decode = servers
    decode.text((tokens := prompt(3 * BLOCK + 5))[: 2 * BLOCK + 1])
    before = decode.metric("external_prefix_cache_hits_total")
    assert decode.text(tokens, prefill.prefill(tokens)) == prefill.alone(tokens)
    until(lambda: decode.metric("external_prefix_cache_hits_total") == before + BLOCK + 5)


def test_blocks_are_freed_if_decode_never_comes_and_are_not_read_later(servers, prompt):
    prefill, decode = servers
    params = prefill.prefill(tokens := prompt(70))
    until(prefill.holds_blocks)
    both_free(prefill)
    assert decode.text(tokens, params) == prefill.alone(tokens)
    assert "no longer holds it" in decode.log.read_text()


def test_parameters_of_another_request_or_connector_are_not_trusted(servers, prompt):
    prefill, decode = servers
    assert decode.text(tokens := prompt(70), prefill.prefill(prompt(70))) == prefill.alone(tokens)
    assert "another prompt" in decode.log.read_text()
    foreign = {"do_remote_prefill": True, "remote_block_ids": [1], "aiordma": {"ranks": 1}}
    assert decode.text(tokens := prompt(40), foreign) == prefill.alone(tokens)
    assert "not from an AiordmaConnector" in decode.log.read_text()
    params = prefill.prefill(tokens := prompt(70))
    params["aiordma"]["ranks"] *= 1024
    assert decode.text(tokens, params) == prefill.alone(tokens)
    assert "they were altered" in decode.log.read_text()
    for odd in ("text", 7, ["list"], "", 0):
        decode.ask(tokens, vllm_xargs={"kv_transfer_params": odd})
    assert decode.text(tokens) == prefill.alone(tokens)
    both_free(prefill, decode)


def test_each_sample_of_a_request_gets_the_blocks(servers, prompt):
    prefill, decode = servers
    params, failures = prefill.prefill(tokens := prompt(70)), decode.log.read_text().count("failed")
    answer = decode.ask(tokens, params, n=4, temperature=1).raise_for_status().json()
    assert len(answer["choices"]) == 4
    assert decode.log.read_text().count("failed") == failures
    both_free(prefill, decode)


def test_decoding_goes_on_during_a_load_and_an_abort_ends_it(servers, prompt):
    prefill, decode = servers
    params, failures = prefill.prefill(tokens := prompt(70)), decode.log.read_text().count("failed")
    with prefill.frozen():
        with decode.asking(tokens, params):
            assert decode.text(prompt(3), max_tokens=1)
            assert decode.holds_blocks()
        both_free(decode)
        assert decode.log.read_text().count("failed") == failures
    both_free(prefill)
    assert decode.text(tokens) == prefill.alone(tokens)


def test_a_frozen_prefill_server_costs_one_lease(servers, prompt):
    prefill, decode = servers
    expected, params = prefill.alone(tokens := prompt(70)), prefill.prefill(tokens)
    with prefill.frozen():
        assert decode.text(tokens, params) == expected
    assert f"no byte for {LEASE} s" in decode.log.read_text()
    both_free(prefill, decode)


def test_blocks_are_freed_if_decode_dies_in_a_load(servers, prompt):
    prefill, decode = servers
    params = prefill.prefill(tokens := prompt(70))
    with prefill.frozen(), decode.asking(tokens, params):
        decode.kill()
    both_free(prefill)
    assert prefill.text(tokens) == prefill.alone(tokens)
