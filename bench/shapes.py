"""Workloads of any size, named like `echo:96K` or `sends:300x160K`."""

from __future__ import annotations

import re
from dataclasses import dataclass

HELP = """\
  echo:96K          one tensor there and back: median microseconds
  tensors:300x160K  that many tensors per acknowledgement: GB/s
  sends:300x160K    the same, but tensorlane sends each by itself, all on one key: GB/s
  pages:7000x5K     that many scattered pages of a pool five times as large: GB/s
"""
UNITS = {"M": 1 << 20, "K": 1 << 10, "": 1}


@dataclass(frozen=True)
class Shape:
    name: str
    kind: str
    count: int
    size: int  # of each tensor or page, in bytes

    @property
    def unit(self) -> str:
        return "µs" if self.kind == "echo" else "GB/s"

    @property
    def title(self) -> str:
        size = size_text(self.size)
        return {
            "echo": f"{size} round trip",
            "tensors": f"{self.count} x {size}",
            "sends": f"{self.count} separate sends of {size}",
            "pages": f"{self.count} scattered {size} pages",
        }[self.kind]


def shape(name: str) -> Shape:
    match = re.fullmatch(r"(?:echo:|(tensors|sends|pages):([1-9]\d*)x)([1-9]\d*)([KM]?)", name)
    if not match or (size := int(match[3]) * UNITS[match[4]]) % 4:
        raise ValueError(f"{name} is no shape of whole float32 elements")
    return Shape(name, match[1] or "echo", int(match[2] or 1), size)


def size_text(size: int) -> str:
    prefix, unit = next(it for it in UNITS.items() if size % it[1] == 0)
    return f"{size // unit} {prefix}iB" if prefix else f"{size} B"
