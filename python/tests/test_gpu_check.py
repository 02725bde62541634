"""The GPU check's PyTorch script, and our own uses of `torch.cuda`, on a fake of that."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from conftest import Program

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
ON_FAKE_CUDA = HERE / "on_fake_cuda.py"
SCRIPT = "".join(it.read_text() for it in sorted(ROOT.glob("gpu-check/pytorch/*.py")))
CHECKED = re.findall(r"^def ([a-z]\w+)\(bench: Bench\)", SCRIPT, re.M)
OURS = re.findall(r"^def (\w+)\(\):", ON_FAKE_CUDA.read_text(), re.M)


@pytest.fixture(scope="module")
def stand_in(only_loopback, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    subprocess.run([ROOT / "device-cuda/stand-in/build", folder], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "CUDA_STAND_IN": "host_backed=1,devices=1"}


@pytest.fixture(scope="module")
def on_fake_cuda(stand_in):
    """One parent for all the cases, because importing torch takes longer than most of them."""
    parent = Program(sys.executable, ON_FAKE_CUDA, env=stand_in)
    yield parent
    parent.end()


@pytest.mark.parametrize("case", CHECKED + OURS)
def test_on_fake_cuda(on_fake_cuda, case):
    seen = len(on_fake_cuda.log)
    on_fake_cuda.say(case)
    assert on_fake_cuda.line() == f"{case} passed", on_fake_cuda.log[seen:]


@pytest.fixture
def gpu_check(start, stand_in, tmp_path):
    """Runs the check from a folder as it is shipped, and returns its report."""
    binary = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/tensorlane-gpu-check"
    (wheel,) = Path(os.environ["TENSORLANE_TEST_WHEEL"]).glob("dist/*.whl")
    (tmp_path / "pytorch").symlink_to(ROOT / "gpu-check/pytorch")
    (tmp_path / wheel.name).symlink_to(wheel)
    (faked := tmp_path / "python").write_text(
        f'#!/bin/sh\nexec {sys.executable} {ON_FAKE_CUDA} "$@"'
    )
    faked.chmod(0o755)

    def gpu_check(only, status=0, python=faked):
        report = tmp_path / "report"
        arguments = ["--files", tmp_path, "--python", python, "--report", report, "--mib", 24]
        run = start(binary, *arguments, "--only", only, env=stand_in)
        printed = run.stdout.read()
        assert run.wait() == status, printed
        return report.read_text()

    return gpu_check


def test_the_check_runs_a_case_with_its_wheel_and_its_allocator(gpu_check):
    report = gpu_check("torch::expandable")
    assert "2 passed, 0 failed" in report
    assert re.search(r"tensorlane from .*/wheel/tensorlane$", report, re.M), report


@pytest.mark.long
def test_the_check_runs_every_case(gpu_check):
    assert f"{len(CHECKED) + 1} passed, 0 failed" in gpu_check("torch")


@pytest.mark.long
def test_the_check_says_so_if_pytorch_sees_no_gpu(gpu_check):
    assert "sees no GPU" in gpu_check("torch", 8, sys.executable)
