"""Takes the core from one process after another, as a hypervisor does from a virtual machine."""

from __future__ import annotations

import os
import random
import signal
import threading
import time
from contextlib import suppress

SHORTEST, LONGEST = 0.0002, 0.003
MEAN = (SHORTEST + LONGEST) / 2
MAX_RATE = 500  # stalls do not overlap, and at this rate they take four fifths of the time


def stall_rate(text: str) -> float:
    if not 0 <= (rate := float(text)) <= MAX_RATE:
        raise ValueError(f"the rate must be from 0 to {MAX_RATE}")
    return rate


class Injector:
    """Stops one of `pids` about `rate` times a second. The seed picks which, when and how long."""

    def __init__(self, pids: list[int], rate: float, seed: int) -> None:
        self.pids = pids
        self.mean_gap = 1 / rate - MEAN
        self.rng = random.Random(seed)
        self.stopping = threading.Event()
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.start()

    def run(self) -> None:
        due = time.monotonic()
        with suppress(ProcessLookupError):
            while True:
                # On a schedule, so that waking late does not lower the rate.
                due += self.rng.expovariate(1 / self.mean_gap)
                if self.stopping.wait(max(0, due - time.monotonic())):
                    return
                pid, length = self.rng.choice(self.pids), self.rng.uniform(SHORTEST, LONGEST)
                due += length
                os.kill(pid, signal.SIGSTOP)
                time.sleep(length)
                os.kill(pid, signal.SIGCONT)

    def stop(self) -> None:
        """Returns with every process running."""
        self.stopping.set()
        self.thread.join()
