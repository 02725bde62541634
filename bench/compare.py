"""Runs `peerbench.py` for every library in turn, several times, and compares the medians.

Prints a Markdown table for each mode. The exit status is 1 if any library failed.
"""

from __future__ import annotations

import sys
from pathlib import Path

from libraries import MODES, PEERS, Samples, Workload, argument_parser, measure

WORKLOADS = {
    "pingpong_p50": Workload("64 B round trip, median", "µs"),
    "pingpong_p99": Workload("64 B round trip, p99", "µs"),
    "stream_1MiB": Workload("64 x 1 MiB", "GB/s"),
    "stream_64MiB": Workload("2 x 64 MiB", "GB/s"),
    "weights": Workload("GPT-2 weights", "s"),
    "kvcache": Workload("2048 scattered 32 KiB pages", "GB/s"),
    "idle": Workload("Idle CPU", "%", is_ranked=False),
}


def chart(samples: Samples, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.8), layout="constrained")
    for axes, (mode, title) in zip(figure.subplots(1, 2, sharey=True), MODES.items(), strict=True):
        ratios = {it.workload.title: it.ratio for it in samples.rows(mode, WORKLOADS) if it.ratio}
        bars = axes.barh(list(ratios), list(ratios.values()))
        axes.bar_label(bars, fmt="%.2fx", padding=3)
        axes.axvline(1, color="black", linewidth=1, linestyle=":")
        axes.margins(x=0.18)
        axes.set(title=title, xlabel="Speed against the best peer")
    figure.axes[0].invert_yaxis()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> int:
    parser = argument_parser(__doc__, seconds=1.5)
    add = parser.add_argument
    add("--workload", choices=("pingpong", "idle", "stream", "weights", "kvcache"))
    add("--chart", type=Path, metavar="FILE", help="also draw the ratios, as SVG or PNG")
    args = parser.parse_args()

    options = ["--workload", args.workload] if args.workload else []
    samples, ended_well = measure(args, PEERS, options, timeout=120 + 10 * args.seconds)
    print(samples.tables(WORKLOADS), end="")
    if args.chart:
        chart(samples, args.chart)
    return int(not ended_well)


if __name__ == "__main__":
    sys.exit(main())
