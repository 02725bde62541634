"""The KV connector and the weight engine, on one pair of real vLLM servers."""

import base64
import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from conftest import PATIENCE, eventually, stop, vllm_servers
from servers import ENVIRONMENT, PYTHON, Failed
from vllm_models import prompt, save
from vllm_pairs import (
    WEIGHTS,
    abandoned,
    alone,
    flags,
    hand_over,
    is_empty,
    loaded,
    loads,
    page_bytes,
    tokens,
)

pytestmark = pytest.mark.timeout(900)
LEASE = 5


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save("full", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def servers(only_loopback, model):
    """Their layouts differ, and both bear a paused peer.

    The first runs one request at a time. The second has a short lease, so tests of that swap them.
    """
    with vllm_servers() as serve:
        yield serve(
            model,
            flags("--max-num-seqs", 1, kv_lease_duration=2 * PATIENCE, silence_limit=30),
            flags(*WEIGHTS, kv_lease_duration=LEASE, silence_limit=30),
            env=[{"VLLM_KV_CACHE_LAYOUT": it} for it in ("LBHNC", "LBNHC")],
        )


def freed(prefill, outcome):
    return prefill.metric("tensorlane_publications_total", outcome=outcome)


@pytest.mark.parametrize("length", [1, 32, 33, 700])
def test_two_servers_say_what_one_does_and_count_the_bytes(servers, length):
    assert hand_over(*servers, prompt(length)) == page_bytes(length)
    assert hand_over(*reversed(servers), prompt(length)) == page_bytes(length)


def test_what_decode_has_in_its_prefix_cache_does_not_travel(servers):
    shared = prompt(330)
    assert hand_over(*servers, shared) == page_bytes(330)
    assert hand_over(*servers, shared + prompt(100)) == page_bytes(430 - 320)
    assert hand_over(*servers, shared[:320]) == page_bytes(1)


def test_several_samples_of_one_prompt_share_one_load(servers):
    (prefill, decode), text = servers, prompt(200)
    before, expired = loaded(decode), freed(prefill, "expired")
    reply = decode.complete(text, n=3, kv_transfer_params=prefill.prefill(text, n=3))
    assert [it["token_ids"] for it in reply["choices"]] == [alone(prefill, text)] * 3
    assert loaded(decode) - before == page_bytes(200)
    is_empty(prefill)
    assert freed(prefill, "expired") == expired


def test_wrong_parameters_fail_their_request_alone_and_make_nobody_dial(servers):
    (prefill, decode), text = servers, prompt(100)
    params = prefill.prefill(text)
    with socket.create_server(("127.0.0.1", 0)) as trap:
        from tensorlane.vllm._layout import Engine, read_engine

        engine, rest, signature = params["tensorlane"].split(".")
        real = read_engine(engine)
        stages = [[(real.stages[0][0][0], f"127.0.0.1:{trap.getsockname()[1]}")]]
        redirected = Engine(real.facts, stages, real.parts).text
        renamed = base64.urlsafe_b64encode(base64.urlsafe_b64decode(rest).replace(b"kv/", b"kw/"))
        wrong = [None, 7, [], {}, "", "é", "." * 2_000_000, params["tensorlane"][:-1]]
        wrong += [f"{redirected}.{rest}.{signature}", f"{engine}.{renamed.decode()}.{signature}"]
        before, moved = loads(decode, "refused"), loaded(decode)
        for ticket in wrong:
            with pytest.raises(Failed, match="500"):
                tokens(decode, text, kv_transfer_params=params | {"tensorlane": ticket})
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()
    assert (loads(decode, "refused") - before, loaded(decode)) == (len(wrong), moved)
    assert tokens(decode, text, kv_transfer_params=params) == alone(prefill, text)
    for odd in "text", 0, ["do_remote_prefill"]:
        try:
            assert tokens(decode, text, vllm_xargs={"kv_transfer_params": odd}) == alone(
                prefill, text
            )
        except Failed:
            decode.call("health")
    hand_over(prefill, decode, prompt(50))


def test_one_requests_parameters_give_another_nothing_and_take_nothing_away(servers):
    (prefill, decode), text = servers, prompt(100)
    params, before = prefill.prefill(text, cache_salt="ours"), loaded(decode)
    for other, salt in (text[:-1], "ours"), ([*text[:-1], 1], "ours"), (text, "theirs"):
        with pytest.raises(Failed, match="500"):
            tokens(decode, other, kv_transfer_params=params, cache_salt=salt)
    assert "are for another prompt" in decode.log
    assert tokens(decode, text, kv_transfer_params=params, cache_salt="ours") == alone(
        prefill, text
    )
    assert loaded(decode) - before == page_bytes(100)


def test_blocks_come_back_at_once_if_decode_rejects_the_request(servers):
    (prefill, decode), text = servers, prompt(100)
    before, params = freed(prefill, "read"), prefill.prefill(text)
    with pytest.raises(Failed, match="400"):
        tokens(decode, text, kv_transfer_params=params, max_tokens=5000)
    eventually(lambda: freed(prefill, "read") == before + 1)
    assert tokens(decode, text, kv_transfer_params=params) == alone(prefill, text)


def test_blocks_come_back_if_decode_never_comes_and_are_then_not_read(servers):
    (decode, prefill), text = servers, prompt(100)
    before, params = freed(prefill, "expired"), prefill.prefill(text)
    assert prefill.metric("kv_cache_usage_perc") > 0
    is_empty(prefill)
    eventually(lambda: freed(prefill, "expired") == before + 1)
    with pytest.raises(Failed, match="500"):
        tokens(decode, text, kv_transfer_params=params)
    assert "NotFound" in decode.log


def test_a_request_that_waits_at_decode_keeps_its_blocks_or_frees_them_if_it_is_aborted(servers):
    (decode, prefill), patient, impatient = servers, prompt(100), prompt(100)
    before = freed(prefill, "read")

    def has_waiting(count):
        eventually(lambda: decode.metric("num_requests_waiting") == count)

    with ThreadPoolExecutor() as pool:
        with abandoned(decode, prompt(10), max_tokens=2000, n=8):
            has_waiting(7)
            params = prefill.prefill(patient)
            waiting = pool.submit(tokens, decode, patient, kv_transfer_params=params)
            with abandoned(decode, impatient, kv_transfer_params=prefill.prefill(impatient)):
                has_waiting(9)
            eventually(lambda: freed(prefill, "read") == before + 1)
            time.sleep(LEASE + 1)
            assert (waiting.done(), freed(prefill, "read")) == (False, before + 1)
        assert waiting.result() == alone(prefill, patient)
    eventually(lambda: freed(prefill, "read") == before + 2)


@pytest.mark.long
def test_prefill_can_pause_while_a_request_waits_at_a_paused_decode(servers):
    (decode, prefill), text = servers, prompt(100)
    decode.call("pause?mode=keep", {})
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(tokens, decode, text, kv_transfer_params=prefill.prefill(text))
        try:
            prefill.call("pause?mode=keep", {}, timeout=60)
        finally:
            for server in servers:
                server.call("resume", {})
        with pytest.raises(Failed, match="500"):
            waiting.result()


def test_a_request_that_is_aborted_in_mid_load_frees_its_blocks_for_good(servers):
    (prefill, decode), text, later = servers, prompt(2000), prompt(2000)
    hand_over(prefill, decode, prompt(10))
    expected, before, moved = alone(prefill, later), loads(decode, "aborted"), loaded(decode)
    params = prefill.prefill(text)
    stop(-prefill.group)
    try:
        with abandoned(decode, text, kv_transfer_params=params):
            eventually(lambda: decode.metric("kv_cache_usage_perc") > 0)
        eventually(lambda: loads(decode, "aborted") == before + 1)
        is_empty(decode)
        # Blocks that hold nothing are the first to be used again.
        assert tokens(decode, later) == expected
    finally:
        prefill.signal(signal.SIGCONT)
    is_empty(prefill)
    assert (tokens(decode, later), loaded(decode)) == (expected, moved)


def test_a_weight_update_gives_vllms_own_checksums(servers, model, start):
    (_, server), text = servers, prompt(50)
    expected = alone(server, text)
    baseline = json.loads(server.call("weight_checker", {"action": "checksum"}))["checksums"]
    server.call("pause", {})
    server.call("weight_checker", {"action": "reset"})

    def compare():
        return json.loads(
            server.call("weight_checker", {"action": "compare", "baseline": baseline})
        )

    assert len(compare()["mismatches"]) > 20
    trainer = Path(__file__).parent / "ranks/vllm_trainer.py"
    start(PYTHON, trainer, model, server.url, env=ENVIRONMENT).finish(quiet=False)
    assert compare() == {"match": True, "mismatches": []}
    server.call("resume", {})
    assert alone(server, text) == expected
    assert hand_over(*servers, prompt(50)) == page_bytes(50)
    assert "39 tensors went straight into the model, and 0 through its loader" in server.log
    size = sum(it.stat().st_size for it in model.glob("*.safetensors"))
    assert 1.98 * size < server.metric("tensorlane_weight_bytes_total") < 2.02 * size
