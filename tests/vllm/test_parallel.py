"""Servers of one or two ranks, over TCP, with a small random model. The tests run in order."""

import pytest
import torch
import transformers

from aiordma import sync

from .servers import LEASE, MODEL, Server, running, until

PROMPTS = [list(range(length, 2 * length)) for length in (5, 64, 150)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By name, a folder and its tensors."""
    tokenizer, models = transformers.AutoTokenizer.from_pretrained(MODEL), {}
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": len(tokenizer)}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.2)
    for seed, name in enumerate(("old", "new")):
        torch.manual_seed(seed)
        model, folder = transformers.LlamaForCausalLM(config), tmp_path_factory.mktemp(name)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        models[name] = folder, model.state_dict()
    return models


@pytest.fixture(scope="module")
def servers(models, tmp_path_factory):
    def start(name, *options):
        options += "--weight-transfer-config", '{"backend": "aiordma"}'
        settings = {"policy": "fail", "extra": {"model": "small"}, "AIORDMA_TRANSPORTS": "tcp"}
        return Server(tmp_path_factory.mktemp("server"), models[name][0], *options, **settings)

    with running(start("new", "-tp=2"), start("old", "-tp=2"), start("old")) as servers:
        yield servers


def subscribe(server, publisher):
    info = {"addresses": f"127.0.0.1:{publisher.port}"}
    server.post("/init_weight_transfer_engine", init_info=info).raise_for_status()


def update(server, **info):
    server.post("/start_weight_update").raise_for_status()
    if (answer := server.post("/update_weights", update_info=info)).is_success:
        server.post("/finish_weight_update").raise_for_status()
    return answer


def test_after_an_update_a_server_equals_a_fresh_one(servers, models):
    def texts(server):
        return [*map(server.alone, PROMPTS)]

    fresh, double, single = servers
    assert (before := texts(single)) == texts(double) != texts(fresh)
    with sync.Publisher(port=0) as publisher:
        for server in (double, single):
            subscribe(server, publisher)
        # With several ranks, vLLM itself does not outlive an error in its workers.
        assert "timeout" in update(single, version=1, timeout=0.5).text
        publisher.publish({"unknown.weight": torch.ones(1)}, 2)
        assert "version 1 is gone" in update(single, version=1).text
        assert "unknown" in update(single, version=2).text
        assert texts(single) == before
        publisher.publish(models["new"][1], 3)
        for server in (double, single):
            update(server, version=3).raise_for_status()
            server.post("/shutdown_weight_transfer_engine").raise_for_status()
    assert texts(single) == texts(double) == texts(fresh)


def test_decode_computes_the_prompt_itself_until_prefill_is_updated_too(servers, models):
    prefill, decode, _ = servers
    tokens = [8] * 70
    assert decode.text(tokens, prefill.prefill(tokens)) == decode.alone(tokens)
    assert "has other weights" in decode.log.read_text()
    with sync.Publisher(port=0) as publisher:
        subscribe(prefill, publisher)
        publisher.publish(models["new"][1], 3)
        update(prefill, version=3).raise_for_status()
        prefill.post("/shutdown_weight_transfer_engine").raise_for_status()


def test_tensor_parallelism_of_equal_size(servers):
    prefill, decode, _ = servers
    for tokens in PROMPTS:
        assert decode.text(tokens, prefill.prefill(tokens)) == prefill.alone(tokens)
    until(lambda: decode.metric("external_prefix_cache_hits_total") == sum(map(len, PROMPTS)))
    until(lambda: not prefill.holds_blocks())
    assert "ran out" not in prefill.log.read_text()


def test_unequal_servers_are_refused_with_the_reason(servers):
    tokens = [7] * 40
    for prefill, decode in ((servers[0], servers[2]), (servers[2], servers[1])):
        assert decode.ask(tokens, prefill.prefill(tokens)).is_server_error
        assert "the prefill server's tensor parallel size is" in decode.log.read_text()
    until(lambda: not any(server.holds_blocks() for server in servers), LEASE + 10)


def test_a_prefill_server_that_dies_fails_that_request_alone(servers):
    prefill, decode, _ = servers
    expected, params = prefill.alone(tokens := [9] * 70), prefill.prefill(tokens)
    prefill.kill()
    assert decode.ask(tokens, params).is_server_error
    until(lambda: not decode.holds_blocks())
    assert decode.text(tokens) == expected
