"""Weight sync between real ranks of PyTorch, and its examples."""

import re
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("only_loopback")

RANKS, EXAMPLES = Path(__file__).parent / "ranks", Path(__file__).parents[1] / "examples"


def test_fsdp_hsdp_and_tensor_parallel_layouts_are_published_and_filled(start):
    assert start(sys.executable, RANKS / "weight_layouts.py").finish(quiet=False) == "passed\n"


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "model", [[], pytest.param(["HuggingFaceTB/SmolLM2-135M-Instruct"], marks=pytest.mark.long)]
)
def test_a_transformer_gives_the_same_logits_through_joins_kills_and_a_restart(start, model):
    program = start("unshare", "--net", sys.executable, RANKS / "weight_training.py", *model)
    assert program.finish(quiet=False) == "passed\n"


def test_the_example_under_torchrun_serves_a_model_that_learns(start):
    options = ["--nproc-per-node", 4, "--standalone", "--local-addr", "127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *options]
    output = start(*launcher, EXAMPLES / "weights_torchrun.py").finish(quiet=False)
    versions, losses = zip(*re.findall(r"version (\d): loss (.*)", output), strict=True)
    assert versions == ("1", "2", "3")
    assert float(losses[0]) > float(losses[1]) > float(losses[2])


def test_the_example_under_ray_has_the_trainers_send_one_copy_and_a_delta(start):
    output = start(sys.executable, EXAMPLES / "weights_ray.py").finish(quiet=False)
    rows = re.findall(r"^by version \d: (.*) copies from trainers, (.*) from", output, re.MULTILINE)
    (sent, relayed), with_deltas = ([float(it) for it in row] for row in rows)
    assert 1 <= sent < 2
    assert 3 <= sent + relayed < sum(with_deltas) < sent + relayed + 0.1
