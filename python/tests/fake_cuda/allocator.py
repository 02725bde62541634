"""A caching allocator, whose segments are of the kind that PYTORCH_CUDA_ALLOC_CONF names."""

import ctypes
import itertools
import os
import weakref

from .streams import call, output, synchronize

SMALL_SEGMENT, PIECE, RESERVATION = 2 << 20, 20 << 20, 200 * (20 << 20)
# By address: the lengths of the tensors, of the segments, and of an expandable one's pieces.
_blocks, _segments, _pieces = {}, {}, {}


def _settings():
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")


def is_expandable():
    return _settings() == "expandable_segments:True"


def backend():
    return "cudaMallocAsync" if _settings() == "backend:cudaMallocAsync" else "native"


def reserved():
    return sum((_pieces if is_expandable() else _segments).values())


def _blocks_in(start, size):
    blocks = sorted(_blocks.copy().items())
    return [(at, at + it) for at, it in blocks if at < start + size and start < at + it]


def _gap(size):
    for start, length in _segments.items():
        if length == SMALL_SEGMENT or size > SMALL_SEGMENT or is_expandable():
            used = [(start, start), *_blocks_in(start, length), (start + length,) * 2]
            for (_, free), (end, _) in itertools.pairwise(used):
                if end - free >= size:
                    return free
    return None


def _new_segment(size):
    size = RESERVATION if is_expandable() else -(-size // SMALL_SEGMENT) * SMALL_SEGMENT
    if is_expandable():
        start = output("cuMemAddressReserve", size, 0, 0, 0)
    elif backend() == "native":
        start = output("cuMemAlloc_v2", size)
    else:
        start = output("cuMemAllocAsync", size, 0)
    _segments[start] = size
    return start


def _map(address, size):
    (start,) = _segments
    for at in range(address - (address - start) % PIECE, address + size, PIECE):
        if at not in _pieces:
            # Pinned, with a file descriptor as its handle, on device 0.
            piece = output("cuMemCreate", PIECE, (ctypes.c_int * 8)(1, 1, 1, 0), 0)
            call("cuMemMap", at, PIECE, 0, piece, 0)
            call("cuMemRelease", piece)
            call("cuMemSetAccess", at, PIECE, (ctypes.c_int * 3)(1, 0, 3), 1)
            _pieces[at] = PIECE


def allocate(size):
    """A buffer whose block is free once it is gone."""
    rounded = -(-size // 512) * 512
    address = _gap(rounded) or _new_segment(rounded)
    if is_expandable():
        _map(address, rounded)
    _blocks[address] = rounded
    buffer = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(buffer, _blocks.pop, address)
    return buffer


def pinned(size):
    return (ctypes.c_uint8 * size).from_address(output("cuMemHostAlloc", size, 1))


def empty_cache():
    synchronize()
    held = _pieces if is_expandable() else _segments
    for start, size in [it for it in held.items() if not _blocks_in(*it)]:
        call(*(["cuMemUnmap", start, size] if is_expandable() else ["cuMemFree_v2", start]))
        del held[start]
