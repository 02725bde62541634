"""The KV connector across layouts, ranks and kinds of cache, and between servers that differ."""

import itertools
import json

import pytest

from conftest import eventually
from servers import Failed, connector
from vllm_models import prompt, save
from vllm_pairs import alone, flags, hand_over, is_empty, loaded, loads, page_bytes, tokens

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TP3 = ["--tensor-parallel-size", "3"]


def layouts(*names):
    return [{"VLLM_KV_CACHE_LAYOUT": it} for it in names]


def test_a_real_model_gives_the_same_text_from_one_rank_to_three_and_back(serve):
    one, three = serve(
        REAL_MODEL, connector(), connector(transports=["tcp"]) + TP3, env=layouts("LBNHC", "LBHNC")
    )
    story = " ".join(
        f"On day {day} the lighthouse keeper counted {day * 7 % 31} ships." for day in range(20)
    )
    for number, (prefill, decode) in enumerate([(one, three), (three, one)]):
        text, before = f"Chapter {number}. {story} On day 3 the lighthouse", loaded(decode)
        reply = decode.complete(text, kv_transfer_params=prefill.prefill(text))
        by_one = one.complete(text, cache_salt="alone")
        assert reply["choices"][0]["text"] == by_one["choices"][0]["text"]
        assert "keeper counted" in reply["choices"][0]["text"]
        assert loaded(decode) - before == 2 * page_bytes(reply["usage"]["prompt_tokens"], layers=30)
        assert decode.metric("tensorlane_received_bytes_total", transport="tcp") == loaded(decode)
    is_empty(one, three)
    assert (loads(one, "done"), loads(three, "done")) == (1, 3)

    def respond(server, params):
        # This route takes the client's id as it is, and vLLM names a request's 18th sample so.
        body = {"input": story, "request_id": "17_rollout", "max_output_tokens": 1}
        return json.loads(server.call("v1/responses", body | {"kv_transfer_params": params}))

    respond(one, respond(three, {"do_remote_decode": True})["kv_transfer_params"])
    eventually(lambda: loads(one, "done") == 2)


def test_every_layout_loads_from_every_other(serve, tmp_path):
    names = "LBNHC", "LBHNC", "BLNHC", "BLHNC", "BHLNC", "LHBNC"
    servers = serve(save("full", tmp_path), *[flags()] * len(names), env=layouts(*names))
    for name, server in zip(names, servers, strict=True):
        assert f"Using {name} KV cache layout" in server.log
    for prefill, decode in itertools.product(servers, repeat=2):
        if prefill is not decode:
            assert hand_over(prefill, decode, prompt(150)) == page_bytes(150)


def test_pipeline_stages_and_ranks_load_from_each_other(serve, tmp_path):
    pair = serve(
        save("full", tmp_path),
        flags("--pipeline-parallel-size", 2),
        flags(*TP3),
        env=layouts("BLNHC", "LHBNC"),
    )
    for prefill, decode in pair, pair[::-1]:
        shared = prompt(100)
        assert hand_over(prefill, decode, shared) == page_bytes(100)
        assert hand_over(prefill, decode, shared + prompt(100)) == page_bytes(200 - 96)


def latents(length):
    return -(-length // 16) * 16 * 4 * 576 * 4


# The bytes of a prompt of 300 tokens, for one rank and for three.
MOVED = {
    "one head": (page_bytes(300, heads=1), 3 * page_bytes(300, heads=1)),
    "latent": (latents(300), 3 * latents(300)),
    # Two layers have all but the last token, and two the three blocks of its window.
    "windows": (page_bytes(299, layers=2) + page_bytes(96, layers=2),) * 2,
    # The other two have the last two inputs of their convolutions.
    "recurrent": (page_bytes(299, layers=2) + 2 * 2 * 192 * 4,) * 2,
}


@pytest.mark.parametrize("kind", MOVED)
def test_each_kind_of_cache_goes_from_one_rank_to_three_and_back(serve, tmp_path, kind):
    one, three = serve(save(kind, tmp_path), flags(), flags(*TP3))
    for (prefill, decode), moved in zip([(three, one), (one, three)], MOVED[kind], strict=True):
        shared = prompt(300)
        assert hand_over(prefill, decode, shared) == moved
        # Where windows and blocks begin and end.
        for length in 1, 2, 32, 33, 63, 64, 65, 66, 95, 96, 97:
            assert hand_over(prefill, decode, prompt(length)) > 0 or length == 1
        hand_over(prefill, decode, shared + prompt(70))
        text = prompt(100)
        both = prefill.prefill(text) | {"do_remote_decode": True}
        assert tokens(decode, text, kv_transfer_params=both) == alone(prefill, text)


def test_servers_that_differ_refuse_each_other_and_say_how(serve, tmp_path):
    model, other = save("full", tmp_path / "model"), save("full", tmp_path / "other", seed=1)
    same = save("full", tmp_path / "same")
    decode, *prefills = serve(
        model,
        flags(policy="recompute"),
        flags("--dtype", "bfloat16"),
        flags("--block-size", 64),
        flags(kv_lease_duration=1),
        env=[None, None, None, {"TENSORLANE_SECRET": "another secret, as long"}],
    )
    prefills += serve(other, flags(role="kv_producer"))
    reasons = [
        'the dtype is "bfloat16" there and "float32" here',
        "the block size is 64 there and 32 here",
        "has another TENSORLANE_SECRET",
        f'the model is "{other}" there and "{model}" here',
    ]
    for prefill, reason in zip(prefills, reasons, strict=True):
        text = prompt(100)
        assert tokens(decode, text, kv_transfer_params=prefill.prefill(text)) == alone(decode, text)
        assert reason in decode.log
        with pytest.raises(Failed, match="500"):
            tokens(prefill, text, kv_transfer_params=decode.prefill(text))
        is_empty(prefill)
    assert (loaded(decode), loads(decode, "refused")) == (0, 4)
    # All but the one with another secret were told, and did not have to wait for their leases.
    read = [it.metric("tensorlane_publications_total", outcome="read") for it in prefills]
    assert read == [1, 1, 0, 1]
    (moved,) = serve(same, flags(model_id=str(model)))
    assert hand_over(moved, decode, prompt(100)) == page_bytes(100)


def test_recurrent_states_of_two_dtypes_of_one_size_are_refused(serve, tmp_path):
    dtypes = [flags("--mamba-cache-dtype", it) for it in ("float16", "bfloat16")]
    (prefill, decode), text = serve(save("recurrent", tmp_path), *dtypes), prompt(100)
    with pytest.raises(Failed, match="500"):
        tokens(decode, text, kv_transfer_params=prefill.prefill(text))
    assert "is float16 there and bfloat16 here" in decode.log


def test_a_server_with_no_secret_does_not_start(serve, tmp_path):
    with pytest.raises(Failed, match="needs the same TENSORLANE_SECRET"):
        serve(save("full", tmp_path), flags(), env=[{"TENSORLANE_SECRET": ""}])
