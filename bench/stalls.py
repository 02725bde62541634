"""Times the 64 B round trip of each library while its two sides keep losing their cores.

One side at a time is stopped for 0.2 to 3 ms, on the same seeded schedule for every library.
Prints a Markdown table for each mode. The exit status is 1 if any library failed.
"""

from __future__ import annotations

import sys

from compare import WORKLOADS
from injector import MAX_RATE, stall_rate
from libraries import FASTEST, argument_parser, measure


def main() -> int:
    parser = argument_parser(__doc__, seconds=3)
    add = parser.add_argument
    add("--rate", type=stall_rate, default=200,
        help=f"stalls a second, from 0 to {MAX_RATE} (default 200)")  # fmt: skip
    add("--seed", type=int, default=0, help="picks the schedule (default 0)")
    args = parser.parse_args()

    options = ["--workload", "pingpong", "--stalls", str(args.rate), "--seed", str(args.seed)]
    samples, ended_well = measure(args, FASTEST, options, timeout=120 + 2 * args.seconds)
    print(f"With {args.rate:g} stalls a second:\n\n{samples.tables(WORKLOADS)}", end="")
    return int(not ended_well)


if __name__ == "__main__":
    sys.exit(main())
