"""The samples in the manual, and the examples that need no launcher."""

import re
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
PAGES = [
    Path(__file__).parents[2] / page
    for page in (
        "README.md",
        "docs/first-steps.md",
        "docs/monitoring.md",
        "docs/python.md",
        "docs/serving.md",
        "docs/weights.md",
    )
]
MANUAL = "".join(page.read_text() for page in PAGES)
SAMPLES = re.findall(r"^```python\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)


def test_the_kv_cache_is_handed_over(start):
    lines = start(sys.executable, EXAMPLES / "kv_handover.py").finish().splitlines()
    assert lines == ["request 1: 40 pages", "request 2: 7 pages", "request 3: 100 pages"]


def test_the_manual_has_samples():
    assert len(SAMPLES) >= 5


@pytest.mark.usefixtures("only_loopback")
@pytest.mark.parametrize(
    "number",
    [
        pytest.param(number, marks=pytest.mark.long) if "import ray" in sample else number
        for number, sample in enumerate(SAMPLES)
    ],
)
def test_a_sample_of_the_manual_runs(start, tmp_path, number):
    sample, path = SAMPLES[number], tmp_path / "sample.py"
    path.write_text(sample)
    # A sample that needs a launcher names it on its first line.
    launch = re.match(r"# torchrun (.*) \S+\.py\n", sample)
    launcher = ["-m", "torch.distributed.run", *launch[1].split()] if launch else []
    start(sys.executable, *launcher, path).finish(quiet=False)


def test_the_packages_docstring_runs():
    import doctest

    import tensorlane.weights

    assert doctest.testmod(tensorlane) == (0, 2)
    assert doctest.testmod(tensorlane.weights) == (0, 3)
