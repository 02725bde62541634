"""The KV connector under aborts, and with servers that die."""

import contextlib
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from conftest import eventually, stop
from servers import Failed
from vllm_models import prompt, save
from vllm_pairs import alone, flags, hand_over, is_empty, loaded, loads, page_bytes, tokens

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]
# So few that every block is used again and again, by requests that wait for one.
FEW_BLOCKS = ["--kv-cache-memory-bytes", 100 * page_bytes(1)]


@pytest.mark.parametrize(("policy", "ranks"), [("recompute", 1), ("fail", 3)])
def test_random_aborts_and_a_killed_prefill_leave_no_wrong_text_and_no_block_in_use(
    serve, tmp_path, policy, ranks
):
    model, chance = save("full", tmp_path), random.Random(policy)
    of_prefill = flags(*FEW_BLOCKS, listen="127.0.0.1:9100", kv_lease_duration=5)
    of_decode = flags(
        "--kv-cache-memory-bytes",
        100 * page_bytes(1) // ranks,
        "--tensor-parallel-size",
        ranks,
        policy=policy,
    )
    prefill, decode = serve(model, of_prefill, of_decode)
    stems = [prompt(400) for _ in range(8)]
    texts = [
        chance.choice(stems)[: chance.randrange(400)] + prompt(chance.randrange(1, 500))
        for _ in range(200)
    ]
    expected = [alone(prefill, it) for it in texts]

    def request(number):
        text, chance = texts[number], random.Random(number)
        limit = chance.choice([600, 600, chance.uniform(0.001, 0.05), chance.uniform(0.05, 1)])
        try:
            params = prefill.prefill(text, timeout=limit if number % 10 == 0 else 600)
            if number == 100:
                prefill.kill()
                limit = 600
            got = tokens(decode, text, kv_transfer_params=params, timeout=limit)
        except Failed as error:
            assert (policy, str(error)[:3]) == ("fail", "500")  # noqa: PT017
            return "failed"
        except OSError:
            return "aborted"
        return "right" if got == expected[number] else f"request {number} is wrong"

    with ThreadPoolExecutor(6) as pool:
        outcomes = Counter(pool.map(request, range(101)))
        assert loads(decode, "failed") > 0
        (prefill,) = serve(model, of_prefill)
        later = Counter(pool.map(request, range(101, 200)))
    print(outcomes, later, {it: loads(decode, it) for it in ("done", "failed", "aborted")})
    assert outcomes.keys() <= {"right", "aborted", "failed"}
    assert later.keys() == {"right", "aborted"}
    assert min(later.values()) >= 15
    assert loaded(decode) > 100 * page_bytes(100)
    is_empty(prefill, decode)
    # The prefix cache has nothing wrong in it either.
    assert [tokens(decode, it) for it in texts[-20:]] == expected[-20:]


@pytest.mark.parametrize("fault", ["killed before any contact", "killed", "stopped"])
def test_a_dead_prefill_fails_its_requests_at_once(serve, tmp_path, fault):
    prefill, decode = serve(save("full", tmp_path), flags(), flags())
    tokens(decode, prompt(10))
    if fault != "killed before any contact":
        hand_over(prefill, decode, prompt(10))
    requests = [(text, prefill.prefill(text)) for text in (prompt(100), prompt(100))]
    if fault == "stopped":
        stop(-prefill.group)
    else:
        prefill.signal(signal.SIGKILL)
    for text, params in requests:
        began = time.monotonic()
        with pytest.raises(Failed, match="500"):
            tokens(decode, text, kv_transfer_params=params)
        # A stopped one has to be silent for two seconds.
        assert time.monotonic() - began < (3 if fault == "stopped" else 2)
    assert "Unavailable" in decode.log
    if fault == "stopped":
        prefill.signal(signal.SIGCONT)
        assert hand_over(prefill, decode, prompt(100)) == page_bytes(100)


def test_blocks_come_back_from_a_decode_that_dies_with_a_request_waiting(serve, tmp_path):
    prefill, decode = serve(
        save("full", tmp_path), flags(kv_lease_duration=2), flags("--max-num-seqs", 1)
    )
    text = prompt(100)
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(tokens, decode, prompt(10), max_tokens=2000, n=8)
            eventually(lambda: decode.metric("num_requests_waiting") > 0)
            waiting = pool.submit(tokens, decode, text, kv_transfer_params=prefill.prefill(text))
            time.sleep(4)
            held = prefill.metric("kv_cache_usage_perc")
        finally:
            decode.kill()
        with contextlib.suppress(OSError):
            waiting.result()
    assert held > 0
    is_empty(prefill)
    eventually(lambda: prefill.metric("tensorlane_publications_total", outcome="expired") == 1)
