"""Compares tensorlane with the fastest peers at many sizes, to find cliffs between workloads.

Prints a Markdown table for each mode, the geometric mean of the ratios, and the worst row. The exit
status is 1 if any library failed. Each SHAPE is like one of these, or names a set:

"""

from __future__ import annotations

import json
import statistics
import sys
from pathlib import Path

import shapes
from libraries import FASTEST, MODES, OURS, PEERS, Samples, Workload, argument_parser, measure
from shapes import Shape, shape, size_text

SIZES = [64 << power for power in range(0, 21, 2)]
SETS = {
    "standard": """
        echo:64 echo:1K echo:8K echo:32K echo:64K echo:128K echo:256K echo:512K echo:1M echo:2M
        echo:8M tensors:2048x2K tensors:512x32K tensors:256x128K tensors:64x1M tensors:1x8M
        tensors:2x64M sends:512x32K sends:256x128K sends:64x1M pages:16384x1K pages:8192x8K
        pages:2048x32K""",
    "curves": " ".join(
        [f"echo:{size}" for size in SIZES]
        + [f"sends:{min(512, max(2, (64 << 20) // size))}x{size}" for size in SIZES]
    ),
}
SETS_HELP = """\
  standard          23 shapes of all four kinds; the default
  curves            round trips and separate sends from 64 B to 64 MiB, for --chart
"""
CHARTED = {"echo": "round trips", "sends": "separate sends"}


def shape_set(text: str) -> list[Shape]:
    return [shape(name) for name in SETS.get(text, text).split()]


def summary(samples: Samples, workloads: dict[str, Workload]) -> str:
    ratios = [
        (row.ratio, f"{title}, {row.workload.title}")
        for mode, title in MODES.items()
        for row in samples.rows(mode, workloads)
        if row.ratio
    ]
    if not ratios:
        return "No row has both tensorlane and a peer."
    mean, (worst, where) = statistics.geometric_mean(it for it, _ in ratios), min(ratios)
    slower = sum(ratio < 1 for ratio, _ in ratios)
    return (
        f"Geometric mean: {mean:.2f}x. Worst row: {worst:.2f}x ({where}). "
        f"Slower than the best peer: {slower} of {len(ratios)} rows."
    )


def curve(samples: Samples, mode: str, library: str, points: list[Shape]) -> dict[int, float]:
    """GB/s by size. A round trip moves its bytes twice."""
    speeds = {}
    for point in sorted(points, key=lambda it: it.size):
        if value := samples.medians(mode, point.name).get(library):
            speeds[point.size] = 2 * point.size / value / 1e3 if point.kind == "echo" else value
    return speeds


def chart(samples: Samples, measured: list[Shape], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5.2), layout="constrained")
    grid = figure.subplots(len(CHARTED), len(MODES), sharex=True, sharey="row")
    lines = {}
    for row, (kind, work) in zip(grid, CHARTED.items(), strict=True):
        points = [it for it in measured if it.kind == kind]
        for axes, (mode, title) in zip(row, MODES.items(), strict=True):
            axes.set(title=f"{title}, {work}", xscale="log", yscale="log")
            for number, library in enumerate((OURS, *PEERS)):
                if speeds := curve(samples, mode, library, points):
                    (lines[PEERS.get(library, library)],) = axes.plot(
                        list(speeds),
                        list(speeds.values()),
                        color=f"C{number}",
                        marker=".",
                        linewidth=2.2 if library == OURS else 1.2,
                    )
            axes.grid(color="0.9")
        row[0].set_ylabel("GB/s")
    sizes = [it.size for it in measured if it.kind in CHARTED] or SIZES
    ticks = [it for it in SIZES[::2] if min(sizes) <= it <= max(sizes)] or [min(sizes)]
    for axes in figure.axes:
        axes.set_xticks(ticks, [size_text(it) for it in ticks])
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    figure.legend(
        lines.values(), lines, loc="outside lower center", ncols=len(PEERS), frameon=False
    )
    # Text stays text, and the same samples give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "sweep"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> int:
    parser = argument_parser(f"{__doc__}{shapes.HELP}{SETS_HELP}", seconds=0.4)
    add = parser.add_argument
    add("sets", nargs="*", type=shape_set, metavar="SHAPE")
    add("--save", type=Path, metavar="FILE", help="also write every run's values, as JSON")
    add("--load", type=Path, metavar="FILE", help="measure nothing, and show what --save wrote")
    add("--chart", type=Path, metavar="FILE", help="also draw speed against size, as SVG or PNG")
    args = parser.parse_intermixed_args()

    chosen = list(dict.fromkeys(it for group in args.sets for it in group))
    if args.load:
        samples, ended_well = Samples(json.loads(args.load.read_text())), True
        saved = dict.fromkeys(name for names in samples.values.values() for name in names)
        chosen = chosen or [shape(name) for name in saved]
    else:
        chosen = chosen or shape_set("standard")
        options = [f"--shape={it.name}" for it in chosen]
        timeout = 120 + len(chosen) * (10 + args.seconds)
        samples, ended_well = measure(args, FASTEST, options, timeout)
    if args.save:
        samples.save(args.save)
    workloads = {it.name: Workload(it.title, it.unit) for it in chosen}
    print(samples.tables(workloads), summary(samples, workloads), sep="\n")
    if args.chart:
        chart(samples, chosen, args.chart)
    return int(not ended_well)


if __name__ == "__main__":
    sys.exit(main())
