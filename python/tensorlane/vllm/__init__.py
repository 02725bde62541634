"""tensorlane inside vLLM 0.36: a KV connector for disaggregated prefill, and a weight engine.

    vllm serve MODEL --weight-transfer-config '{"backend": "tensorlane"}' \\
        --kv-transfer-config '{"kv_connector": "TensorlaneConnector", "kv_role": "kv_both"}'

vLLM finds both through an entry point. Every one of its processes loads that, so this module
imports nothing until it is used.
"""

import contextlib
import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._connector import TensorlaneConnector
    from ._trainer import TrainerEngine, TrainerInitInfo
    from ._weights import WeightEngine

__all__ = ["TensorlaneConnector", "TrainerEngine", "TrainerInitInfo", "WeightEngine", "register"]

_HOMES = {
    "TensorlaneConnector": "._connector",
    "TrainerEngine": "._trainer",
    "TrainerInitInfo": "._trainer",
    "WeightEngine": "._weights",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def register() -> None:
    """Makes the connector and both weight engines known to vLLM. It may be called again."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.weight_transfer import factory

    for add, name, class_name in [
        (KVConnectorFactory.register_connector, "TensorlaneConnector", "TensorlaneConnector"),
        (factory.WeightTransferEngineFactory.register_engine, "tensorlane", "WeightEngine"),
        (factory.WeightTransferTrainerFactory.register_engine, "tensorlane", "TrainerEngine"),
    ]:
        # That is how each refuses a name that it knows.
        with contextlib.suppress(ValueError):
            add(name, __name__, class_name)
