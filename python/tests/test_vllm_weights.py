"""The weight engine with a real model, several ranks on each side, and what can go wrong."""

import json
import re
from pathlib import Path

import pytest
from safetensors.torch import load_file

import tensorlane as tl
from servers import ENVIRONMENT, PYTHON, Failed
from tensorlane import weights
from vllm_models import prompt, save
from vllm_pairs import SMALL_CACHE, WEIGHTS, alone, flags, hand_over, page_bytes, tokens

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]
TRAINER = Path(__file__).parent / "ranks/vllm_trainer.py"


def checksums(server):
    return json.loads(server.call("weight_checker", {"action": "checksum"}))["checksums"]


def wipe(server):
    """Gives the checksums from before."""
    baseline = checksums(server)
    server.call("pause", {})
    server.call("weight_checker", {"action": "reset"})
    assert checksums(server) != baseline
    return baseline


def test_a_sharded_trainer_updates_a_real_model_on_one_rank_and_on_three(serve, start):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    servers = serve(
        model, [*WEIGHTS, "--dtype", "bfloat16"], [*WEIGHTS, "--tensor-parallel-size", "3"]
    )
    baselines = [wipe(it) for it in servers]
    torchrun = [PYTHON, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    start(*torchrun, TRAINER, model, *(it.url for it in servers), env=ENVIRONMENT).finish(
        quiet=False
    )
    for server, baseline in zip(servers, baselines, strict=True):
        assert checksums(server) == baseline
        assert "272 tensors went straight into the model, and 0 through" in server.log
        server.call("resume", {})
        assert "Paris" in server.complete("The capital of France is")["choices"][0]["text"]


@pytest.mark.parametrize(
    ("kind", "mode"), [("latent", "direct"), ("recurrent", "direct"), ("full", "layerwise")]
)
def test_other_models_and_ways_of_loading_need_no_table(serve, start, tmp_path, kind, mode):
    env = {"VLLM_RELOAD_MODE": mode}
    (server,) = serve(save(kind, tmp_path), [*SMALL_CACHE, *WEIGHTS], env=[env])
    text = prompt(50)
    expected, baseline = alone(server, text), wipe(server)
    start(PYTHON, TRAINER, tmp_path, server.url, env=ENVIRONMENT).finish(quiet=False)
    assert checksums(server) == baseline
    server.call("resume", {})
    assert alone(server, text) == expected
    assert (" 0 tensors went straight" in server.log) == (mode == "layerwise")


def test_a_plain_publisher_serves_too_and_a_failed_update_leaves_the_server_able_to_take_the_next(
    serve, tmp_path
):
    (server,) = serve(save("full", tmp_path), [*SMALL_CACHE, *WEIGHTS])
    state, baseline = load_file(tmp_path / "model.safetensors"), wipe(server)

    def update(**info):
        server.call("start_weight_update", {})
        server.call("update_weights", {"update_info": info})
        server.call("finish_weight_update", {})

    with pytest.raises(Failed):
        update(version=1)
    with tl.Worker("trainer", secret=ENVIRONMENT["TENSORLANE_SECRET"]) as worker:
        info = {"name": "policy", "root": "trainer", "address": worker.address, "timeout": 2}
        for wrong in {"address": "nowhere"}, {"root": 7}, {"rot": "trainer"}:
            with pytest.raises(Failed):
                server.call("init_weight_transfer_engine", {"init_info": info | wrong})
        server.call("init_weight_transfer_engine", {"init_info": info})
        publisher = weights.Publisher(worker, "policy", keep=3)
        publisher.publish({name: it for name, it in state.items() if "mlp" not in name}, 2)
        publisher.publish({name: it[:-1] for name, it in state.items()}, 3)
        publisher.publish(state, 4)
        for version in 1, 2, 3, 5, None, "4":
            with pytest.raises(Failed):
                update(version=version)
        update(version=4)
    assert checksums(server) == baseline


def test_no_cache_is_loaded_across_a_weight_update(serve, start, tmp_path):
    model, trained = save("full", tmp_path / "model"), save("full", tmp_path / "trained", seed=1)
    prefill, decode = serve(model, flags(*WEIGHTS), flags(*WEIGHTS, "--tensor-parallel-size", 3))

    def update(server, versions):
        server.call("pause", {})
        start(
            PYTHON, TRAINER, trained, server.url, env=ENVIRONMENT | {"VERSIONS": versions}
        ).finish(quiet=False)
        server.call("resume", {})

    text = prompt(100)
    update(decode, "2")
    with pytest.raises(Failed, match="500"):
        tokens(decode, text, kv_transfer_params=prefill.prefill(text))
    assert "the weights are as loaded there and version 2 of policy here" in decode.log
    # The same weights, under another number.
    update(prefill, "4")
    assert hand_over(prefill, decode, text) == page_bytes(100)

    # An update that fails once it has written some of the weights.
    prefill.call("pause", {})
    with tl.Worker("trainer", secret=ENVIRONMENT["TENSORLANE_SECRET"]) as worker:
        info = {"name": "policy", "root": "trainer", "address": worker.address}
        prefill.call("init_weight_transfer_engine", {"init_info": info})
        state, publisher = (
            load_file(model / "model.safetensors"),
            weights.Publisher(worker, "policy"),
        )
        publisher.publish({name: it for name, it in state.items() if "mlp" not in name}, 5)
        prefill.call("start_weight_update", {})
        prefill.call("update_weights", {"update_info": {"version": 5}})
        with pytest.raises(Failed):
            prefill.call("finish_weight_update", {})
    prefill.call("resume", {})
    text = prompt(100)
    with pytest.raises(Failed, match="500"):
        tokens(decode, text, kv_transfer_params=prefill.prefill(text))
    assert "the weights are partly updated" in decode.log


@pytest.mark.usefixtures("only_loopback")
def test_the_manuals_commands_and_programs_work(start):
    page = (Path(__file__).parents[2] / "docs/vllm.md").read_text()
    _, commands = re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    programs = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    on_a_cpu = (
        "--enforce-eager --dtype float32 --max-model-len 256 --kv-cache-memory-bytes 99999999"
    )
    script = f"""
        vllm() {{ {PYTHON} -m vllm.entrypoints.cli.main "$@" {on_a_cpu} >&2; }}
        {commands}
        for port in 8001 8002; do
            until curl -sf http://127.0.0.1:$port/health; do sleep 1; done
        done
        for program; do {PYTHON} -c "$program" 2>&1 | grep -E 'Paris|bytes|Error'; done
        echo done
        wait
    """
    shell = start("bash", "-c", script, "-", *programs, env=ENVIRONMENT)
    text, loaded, sent = iter(shell.line, "done")
    assert text.startswith("Paris")
    assert float(loaded.split()[-1]) > 0
    assert int(sent.split()[0]) > 269_000_000
