"""Sends a model's weights to vLLM servers: first changed, and then as they were saved.

vllm_trainer.py MODEL URL...    alone, or under torchrun, which shards the model with FSDP2
"""

import os
import sys

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

from tensorlane.vllm import TrainerInitInfo

rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
if size > 1:
    dist.init_process_group("gloo")
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (size,)))

for url in sys.argv[2:]:
    trainer = WeightTransferTrainerFactory.trainer_init(
        TrainerInitInfo(rank=rank, size=size),
        client=HTTPVLLMWeightSyncClient(url),
        source=ModuleSource(model),
    )
    for _ in range(int(os.environ.get("VERSIONS", 2))):
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.neg_()
        trainer.send_weights()
    if size > 1:
        dist.barrier()
    trainer.shutdown()
if size > 1:
    dist.destroy_process_group()
