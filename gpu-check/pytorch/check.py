"""Runs one case of tensorlane under PyTorch on a GPU, or with no argument lists them.

tensorlane-gpu-check starts this once for each case.
"""

import argparse
import faulthandler
import importlib.util
import os
import signal
import sys
import zipfile

# The exit status that says that this machine cannot run the cases.
CANNOT_RUN = 77


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?")
    parser.add_argument("--mib", type=int, default=256, help="the size of a large tensor")
    parser.add_argument(
        "--wheel", nargs=2, metavar=("FILE", "FOLDER"), help="use this, unpacked there once"
    )
    options = parser.parse_args(arguments)
    faulthandler.enable()
    # A case that hangs is asked to end before it is killed, and then shows where it is.
    faulthandler.register(signal.SIGTERM, chain=True)
    if importlib.util.find_spec("torch") is None:
        print(f"{sys.executable} has no PyTorch")
        return CANNOT_RUN
    if options.wheel:
        file, folder = options.wheel
        if not os.path.exists(folder):
            with zipfile.ZipFile(file) as wheel:
                wheel.extractall(folder)
        sys.path.insert(0, folder)

    import torch

    import graphs
    import harness
    import memory
    import ordering
    import tensorlane
    import values

    cases = {
        it.__name__: it for module in (ordering, memory, graphs, values) for it in module.CASES
    }
    if options.case is None:
        harness.note(f"Python {sys.version.split()[0]}, PyTorch {torch.__version__}")
        harness.note(f"tensorlane from {tensorlane.__path__[0]}")
        if not torch.cuda.is_available():
            print(f"PyTorch {torch.__version__} sees no GPU")
            return CANNOT_RUN
        print(*(f"case: {name}" for name in cases), sep="\n")
        return 0
    if options.case not in cases:
        parser.error(f"there is no case {options.case}")

    # PyTorch reads this when it is imported.
    variable, wanted = "PYTORCH_CUDA_ALLOC_CONF", memory.ALLOCATORS.get(options.case)
    if os.environ.get(variable) != wanted or "PYTORCH_ALLOC_CONF" in os.environ:
        kept = {name: it for name, it in os.environ.items() if not name.endswith("_ALLOC_CONF")}
        os.execve(sys.executable, sys.orig_argv, kept | ({variable: wanted} if wanted else {}))
    harness.run(cases[options.case], min(options.mib, 256) << 20)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
