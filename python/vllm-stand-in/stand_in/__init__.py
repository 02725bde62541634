"""A platform on which vLLM's CUDA wheel runs on a CPU, with PyTorch in place of its kernels.

The server, the scheduler, the block manager, the loader and the connectors are vLLM's own, and the
cache has the layouts that it has on CUDA. It shows behaviour, and nothing of a GPU's speed.
"""


def platform() -> str:
    return "stand_in.platform.StandIn"
