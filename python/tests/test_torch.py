"""The backend for torch.distributed, between real ranks."""

import os
import re
import sys
from pathlib import Path

import pytest

from conftest import Program

pytestmark = pytest.mark.usefixtures("only_loopback")

HERE = Path(__file__).parent


@pytest.fixture
def torchrun(start):
    def torchrun(ranks, *program):
        options = ["--nproc-per-node", ranks, "--standalone", "--local-addr", "127.0.0.1"]
        launcher = start(sys.executable, "-m", "torch.distributed.run", *options, *program)
        return launcher.finish(quiet=False)

    return torchrun


def test_point_to_point_calls_and_collectives_work_under_torchrun(torchrun):
    assert torchrun(3, HERE / "ranks/point_to_point.py").split() == ["passed"] * 3


def test_a_subgroup_takes_part_in_the_split_of_a_world_that_has_a_device_id(start):
    assert start(sys.executable, HERE / "ranks/nccl_subgroups.py").finish(quiet=False) == "passed\n"


@pytest.fixture(scope="module")
def like_gloo(only_loopback):
    """One parent for all the cases, because importing torch takes longer than most of them."""
    parent = Program(sys.executable, HERE / "ranks/like_gloo.py", "tensorlane")
    yield parent
    parent.end()


CASES = re.findall(r"^@case\b.*\ndef (\w+)", (HERE / "ranks/like_gloo.py").read_text(), re.M)


@pytest.mark.parametrize(
    "case", [pytest.param(it, marks=pytest.mark.long) if "paused" in it else it for it in CASES]
)
def test_as_on_gloo(like_gloo, case):
    like_gloo.say(case)
    assert like_gloo.line() == f"{case} passed", like_gloo.log


@pytest.mark.long
def test_the_point_to_point_tests_of_torchs_own_suite_pass(start):
    chosen = [f"-k{it}" for it in ("send", "recv", "monitored_barrier", "backend")]
    suite = start(sys.executable, HERE / "ranks/torch_suite.py", "tensorlane", *chosen)
    suite.finish(quiet=False)
    ran, skipped = re.search(r"Ran (\d+) tests.*OK \(skipped=(\d+)\)", suite.log, re.S).groups()
    assert int(ran) - int(skipped) >= 19


@pytest.mark.long
def test_the_pipeline_example_has_the_same_losses_as_on_gloo(torchrun):
    ours = torchrun(2, HERE / "ranks/counted_pipeline.py")
    assert ours == torchrun(2, HERE.parent / "examples/pipeline.py", "gloo")
    losses = [float(line.split()[-1]) for line in ours.splitlines()]
    assert len(losses) == 5
    assert losses[-1] < 0.9 * losses[0]


def test_a_killed_rank_fails_the_receive_that_waits_for_it(python, tmp_path):
    text = """
        import torch, torch.distributed as dist
        rank = int(sys.argv[1])
        dist.init_process_group("tensorlane", f"file://{sys.argv[2]}", rank=rank, world_size=2)
        (dist.recv if rank else dist.send)(torch.zeros(1), 1 - rank)
        print("up")
        try:
            dist.recv(torch.zeros(1), 1 - rank)
        except dist.DistBackendError as error:
            print(error.__cause__.code, error.__cause__.peer)
    """
    ranks = [python(text, rank, tmp_path / "store") for rank in range(2)]
    assert [it.line() for it in ranks] == ["up", "up"]
    ranks[0].kill()
    assert ranks[1].finish(quiet=False) == "Unavailable rank0\n"


def test_ranks_on_two_hosts_listen_where_they_reach_the_store(python, start):
    text = """
        import ctypes, subprocess
        rank = int(sys.argv[1])
        assert ctypes.CDLL(None).unshare(0x40000000) == 0  # CLONE_NEWNET
        print("apart")
        input()
        for command in f"address add 192.0.2.{rank + 1}/24 dev wire", "link set wire up":
            subprocess.run(["ip", *command.split()], check=True)
        subprocess.run("ip link set lo up".split(), check=True)

        import torch, torch.distributed as dist, tensorlane.torch
        dist.init_process_group("tensorlane", "tcp://192.0.2.1:29500", rank=rank, world_size=2)
        tensor = torch.full([1 << 20], rank)
        (dist.recv if rank == 0 else dist.send)(tensor, 1 - rank)
        print(tensorlane.torch.worker().address.split(":")[0], tensor.min().item())
        dist.destroy_process_group()
    """
    environment = {"GLOO_SOCKET_IFNAME": "wire", "OPENBLAS_NUM_THREADS": "1"}
    ranks = [python(text, rank, env=environment) for rank in range(2)]
    assert [it.line() for it in ranks] == ["apart", "apart"]
    ends = [["name", "wire", "netns", it.pid] for it in ranks]
    start("ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]).finish()
    assert os.readlink(f"/proc/{ranks[0].pid}/ns/net") != os.readlink("/proc/self/ns/net")
    for rank in ranks:
        rank.say()
    assert [it.finish(quiet=False) for it in ranks] == ["192.0.2.1 1\n", "192.0.2.2 1\n"]
