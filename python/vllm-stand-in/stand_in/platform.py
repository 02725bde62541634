"""The platform: vLLM's own for CPUs, but for what needs compiled code."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class StandIn(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def get_cpu_architecture(cls) -> Any:
        return CpuArchEnum.OTHER  # Selects the model runner that needs no Triton.

    @classmethod
    def import_kernels(cls) -> None:
        from . import kernels  # noqa: F401

    @classmethod
    def get_attn_backend_cls(cls, selected: Any, attn_selector_config: Any, **_rest: Any) -> str:
        if attn_selector_config.use_mla:
            return "vllm.v1.attention.backends.mla.cpu_mla.CPUMLABackend"
        return "stand_in.attention.Backend"

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        return []  # Or NixlConnector pins every server to the same core.

    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        executor = config.parallel_config.distributed_executor_backend
        overlaps_steps = config.scheduler_config.async_scheduling
        super().check_and_update_config(config)
        # As on a GPU: one rank needs no process of its own, and steps are scheduled ahead.
        config.parallel_config.distributed_executor_backend = executor
        config.scheduler_config.async_scheduling = overlaps_steps
        config.compilation_config.custom_ops[:] = ["none"]
