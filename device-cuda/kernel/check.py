"""Checks that gather.ptx is what NVRTC makes of gather.cu, and that it suits every GPU.

scripts/test-kernel installs the tools and runs this.
"""

import argparse
import ctypes
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PTX = HERE / "gather.ptx"
KERNELS = 2
# With more, fewer than four blocks fit on a multiprocessor.
MOST_REGISTERS = 64
# The oldest driver that is supported has the first of these assemblers.
TARGETS = {"old": [50, 70, 80, 86], "new": [75, 80, 89, 90, 100, 120]}


def compile_source(libraries: Path) -> str:
    # NVRTC looks for its built-ins by name, and finds them once they are loaded.
    ctypes.CDLL(str(next(libraries.glob("libnvrtc-builtins.so.*"))))
    nvrtc = ctypes.CDLL(str(next(libraries.glob("libnvrtc.so.*"))))
    program, source = ctypes.c_void_p(), (HERE / "gather.cu").read_bytes()
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"gather.cu", 0, None, None):
        sys.exit("FAILED: NVRTC does not start")

    def fetch(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    options = (ctypes.c_char_p * 1)(b"--gpu-architecture=compute_50")
    status = nvrtc.nvrtcCompileProgram(program, len(options), options)
    if status or fetch("ProgramLog").strip():
        sys.exit(f"{fetch('ProgramLog')}\nFAILED: NVRTC does not take gather.cu cleanly")
    return fetch("PTX").rstrip() + "\n"


def assemble(ptxas: Path, target: int) -> int:
    """The most registers that a kernel takes."""
    command = [str(ptxas), "-v", "-Werror", f"-arch=sm_{target}", "-o", "/dev/null", str(PTX)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    said = done.stdout + done.stderr
    registers = [int(count) for count in re.findall(r"Used (\d+) registers", said)]
    # A kernel with a stack can make the driver wait for the device, to find room for it.
    lean = said.count(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads")
    if done.returncode or lean != KERNELS or max(registers) > MOST_REGISTERS:
        sys.exit(f"{said}\nFAILED: sm_{target}: an error, a spill or too many registers")
    return max(registers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", type=Path)
    parser.add_argument("--update", action="store_true", help="write gather.ptx anew")
    arguments = parser.parse_args()

    ptx = compile_source(arguments.tools / "old/nvidia/cuda_nvrtc/lib")
    if arguments.update:
        PTX.write_text(ptx)
    if PTX.read_text() != ptx:
        sys.exit("FAILED: gather.ptx is out of date: run scripts/test-kernel --update")
    print("ok: gather.ptx is what gather.cu gives")
    for tools, targets in TARGETS.items():
        ptxas = next((arguments.tools / tools).rglob("bin/ptxas"))
        for target in targets:
            print(f"ok: the {tools} ptxas for sm_{target}: {assemble(ptxas, target)} registers")


if __name__ == "__main__":
    main()
