"""`tensorlane pull` beside `tar` through a plain socket followed by `sync`, in turns.

Run it as root of a network namespace of its own. Prints one JSON object for each folder and link.
"""

import argparse
import filecmp
import json
import os
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The number of files in each made-up folder, and the bytes in each file.
MADE_UP = {"shards": (4, 500_000_000), "mid-size": (1000, 300_000), "small": (20_000, 4000)}


def make(name: str, folder: Path) -> Path:
    if name == "smollm2":
        import huggingface_hub

        return Path(huggingface_hub.hf_hub_download(SMOLLM2, "config.json")).parent
    count, size = MADE_UP[name]
    block = os.urandom(size + count)
    for number in range(count):
        path = folder / str(number // 500) / str(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(memoryview(block)[number : number + size])
    return folder


def tar(source: Path, to: Path, blocks: int) -> float:
    """Each tar has the socket itself, with no pipe or other program between."""
    common = ["tar", f"--blocking-factor={blocks}", "--file=-", "--directory"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        began = time.monotonic()
        with socket.create_connection(listener.getsockname()) as ours, listener.accept()[0] as its:
            to.mkdir()
            sender = subprocess.Popen([*common, str(source), "-ch", "."], stdout=its.fileno())
            subprocess.run([*common, str(to), "-xB"], stdin=ours.fileno(), check=True)
            os.sync()
            seconds = time.monotonic() - began
        sender.wait()
    return seconds


def pull(source: Path, to: Path, command: str) -> float:
    """The server is new, so it has no digest ready."""
    with subprocess.Popen([command, "serve", source], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            address, began = server.stdout.readline().split()[-1], time.monotonic()
            arguments = [command, "pull", "--transport=tcp", address, str(to)]
            subprocess.run(arguments, stdout=subprocess.DEVNULL, check=True)
            os.sync()
            return time.monotonic() - began
        finally:
            server.kill()


def measure(source: Path, to: Path, command: str, rounds: int) -> dict[str, float]:
    ways: dict[str, Callable[[Path, Path], float]] = {
        "pull": partial(pull, command=command),
        "tar": partial(tar, blocks=20),
        "tar_1mib_records": partial(tar, blocks=2048),
    }
    files = [it.relative_to(source) for it in source.rglob("*") if it.is_file()]
    times: dict[str, list[float]] = {name: [] for name in ways}
    for turn in range(rounds):
        names = list(ways)
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            os.sync()
            times[name].append(ways[name](source, to))
            if not all(filecmp.cmp(source / it, to / it, shallow=False) for it in files):
                raise RuntimeError(f"{name} has made a wrong copy")
            shutil.rmtree(to)
    medians = {f"{name}_seconds": statistics.median(it) for name, it in times.items()}
    ours, *theirs = medians.values()
    megabytes = sum((source / it).stat().st_size for it in files) / 1e6
    return {"megabytes": megabytes, **medians, "ratio": min(theirs) / ours}


def main() -> None:
    folders = ["smollm2", *MADE_UP]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", default="tensorlane")
    parser.add_argument("--folder", action="append", choices=folders, help="default: all")
    parser.add_argument("--disk", help="a folder on the disk to write to")
    parser.add_argument("--megabits", type=int, help="a cap on the link, per second")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if options.megabits:
        cap = f"tc qdisc add dev lo root tbf rate {options.megabits}mbit burst 1mb latency 20ms"
        subprocess.run(cap.split(), check=True)
    for name in options.folder or folders:
        with tempfile.TemporaryDirectory(dir=options.disk) as work:
            source = make(name, Path(work, "from"))
            figures = measure(source, Path(work, "to"), options.command, options.rounds)
        rounded = {name: round(figure, 3) for name, figure in figures.items()}
        print(json.dumps({"folder": name, **rounded}), flush=True)


if __name__ == "__main__":
    main()
