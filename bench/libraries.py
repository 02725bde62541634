"""The libraries that are compared, and running `peerbench.py` for each in turn."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

OURS = "tensorlane"
PEERS = {
    "nixl": "NIXL",
    "mpi": "Open MPI",
    "mooncake": "Mooncake",
    "gloo": "Gloo",
    "tensorpipe": "TensorPipe",
    "tensorflow": "TensorFlow",
}
# Those that are the best peer at some size.
FASTEST = ("nixl", "mpi", "gloo")
MODES = {"tcp": "TCP", "local": "Same host"}
# The others have no transport for one host.
LOCAL = {OURS, "nixl", "mpi", "tensorpipe"}


@dataclass(frozen=True)
class Workload:
    title: str
    unit: str
    is_ranked: bool = True

    def speed(self, value: float) -> float:
        return value if self.unit == "GB/s" else 1 / value


@dataclass(frozen=True)
class Row:
    workload: Workload
    medians: dict[str, float]  # by library
    ratio: float | None  # how many times as fast as the best peer tensorlane is


@dataclass
class Samples:
    """The value of each run: by mode, then workload, then library."""

    values: dict[str, dict[str, dict[str, list[float]]]] = field(default_factory=dict)

    def add(self, mode: str, workload: str, library: str, value: float) -> None:
        by_library = self.values.setdefault(mode, {}).setdefault(workload, {})
        by_library.setdefault(library, []).append(value)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(self.values) + "\n")

    def medians(self, mode: str, workload: str) -> dict[str, float]:
        by_library = self.values.get(mode, {}).get(workload, {})
        return {library: statistics.median(runs) for library, runs in by_library.items()}

    def rows(self, mode: str, workloads: dict[str, Workload]) -> Iterator[Row]:
        for name, workload in workloads.items():
            medians, ratio = self.medians(mode, name), None
            if workload.is_ranked and OURS in medians and len(medians) > 1:
                best = max(workload.speed(value) for it, value in medians.items() if it != OURS)
                ratio = workload.speed(medians[OURS]) / best
            if medians:
                yield Row(workload, medians, ratio)

    def tables(self, workloads: dict[str, Workload]) -> str:
        """Markdown, with a table for each mode."""
        rows = {mode: list(self.rows(mode, workloads)) for mode in MODES}
        return "\n".join(table(MODES[mode], rows[mode]) for mode in MODES if rows[mode])


def table(title: str, rows: list[Row]) -> str:
    libraries = [it for it in (OURS, *PEERS) if any(it in row.medians for row in rows)]
    head = [title, *(PEERS.get(it, it) for it in libraries), "Against the best peer"]
    lines = [head, ["---"] * len(head)]
    for row in rows:
        rounded = {it: f"{float(f'{value:.3g}'):g}" for it, value in row.medians.items()}
        values = [rounded.get(it, "") for it in libraries]
        ratio = f"{row.ratio:.2f}x" if row.ratio else ""
        lines.append([f"{row.workload.title}, {row.workload.unit}", *values, ratio])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def argument_parser(description: str | None, seconds: float) -> argparse.ArgumentParser:
    """A parser with the options that `measure` reads."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--runs", type=int, default=3, help="how often each library runs (default 3)")
    add("--seconds", type=float, default=seconds,
        help="timed part of each workload (default %(default)s)")  # fmt: skip
    add("--peer", action="append", choices=PEERS, help="only this one; repeatable")
    add("--mode", choices=MODES, help="only this one")
    add("--torch-python", default=sys.executable, help="the interpreter that has torch")
    add("--mpi-python", default=sys.executable, help="the interpreter that has mpi4py")
    return parser


def measure(
    args: argparse.Namespace, peers: Iterable[str], options: Sequence[str], timeout: float
) -> tuple[Samples, bool]:
    """Runs the libraries in turn with these `options`, and says whether all ended well."""
    pythons = {"gloo": args.torch_python, "tensorpipe": args.torch_python, "mpi": args.mpi_python}
    libraries, modes = (OURS, *(args.peer or peers)), [args.mode] if args.mode else MODES
    turns = [(it, mode) for mode in modes for it in libraries if mode == "tcp" or it in LOCAL]
    samples, all_ended_well = Samples(), True
    for number in range(args.runs):
        for library, mode in turns:
            print(f"run {number + 1} of {args.runs}: {library}, {mode}", file=sys.stderr)
            command = [
                pythons.get(library, sys.executable),
                Path(__file__).with_name("peerbench.py"),
            ]
            command += ["--peer", library, "--mode", mode, *options]
            command += ["--seconds", str(args.seconds), "--timeout", str(timeout)]
            run = subprocess.run(command, capture_output=True, text=True, check=False)
            for result in map(json.loads, run.stdout.splitlines()):
                if result["value"] is not None:
                    samples.add(mode, result["workload"], library, result["value"])
            if run.returncode != 0:
                print(
                    f"{library} failed:\n{run.stdout[-500:]}{run.stderr[-1500:]}", file=sys.stderr
                )
                all_ended_well = False
    return samples, all_ended_well
