"""A Llama trains under FSDP2, while tensor-parallel replicas come, die and outlive the trainer.

usage: weight_training.py [MODEL]    as root of a network namespace of its own
"""

import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from crew import Crew
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import tensorlane as tl
from tensorlane import weights

warnings.simplefilter("ignore")
MODEL = sys.argv[1] if len(sys.argv) > 1 else None
SMALL = {"vocab_size": 8001, "hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
CONFIG = LlamaConfig.from_pretrained(MODEL) if MODEL else LlamaConfig(**SMALL)
ROOT, TP = "127.0.0.1:7000", CONFIG.num_key_value_heads
TOKENS = torch.arange(100, 116)[None]
folder = tempfile.TemporaryDirectory()


class Trainer:
    def __init__(self, rank, size, resume=None):
        torch.manual_seed(0)
        self.model = (
            LlamaForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
            if MODEL
            else LlamaForCausalLM(CONFIG)
        )
        if resume:
            self.model.load_state_dict(torch.load(f"{folder.name}/{resume}")["state"])
        mesh = init_device_mesh("cpu", (size,))
        for module in *self.model.model.layers, self.model:
            fully_shard(module, mesh=mesh)
        # A restarted trainer takes other steps, so that its versions are not the old ones.
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.02 if resume else 0.01)
        worker = tl.Worker(f"trainer:{rank}", ROOT if rank == 0 else "127.0.0.1:0", ["tcp"])
        worker.add_peer("trainer", ROOT)
        self.publisher = weights.Publisher(worker, "policy", rank=rank, size=size, delta=True)

    def step(self, version):
        self.model(TOKENS, labels=TOKENS).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.publisher.publish(self.model.state_dict(), version)
        # For the comparison only.
        state = {name: it.full_tensor() for name, it in self.model.state_dict().items()}
        with torch.no_grad():
            logits = self.model(TOKENS).logits
        self.model.reshard()
        if dist.get_rank() == 0:
            torch.save({"state": state, "logits": logits}, f"{folder.name}/{version}")


class Reader:
    def __init__(self, rank, size, name):
        self.mesh, self.model = init_device_mesh("cpu", (size,)), LlamaForCausalLM(CONFIG).float()
        plan = {f"self_attn.{it}_proj": ColwiseParallel() for it in "qkv"}
        plan |= {f"mlp.{it}_proj": ColwiseParallel() for it in ("gate", "up")}
        plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
        for layer in self.model.model.layers:
            parallelize_module(layer, self.mesh, plan)
        worker = tl.Worker(f"{name}:{rank}", transports=["tcp"], connect_limit=120)
        worker.add_peer("trainer", ROOT)
        self.subscriber, self.thread = weights.Subscriber(worker, "policy"), ThreadPoolExecutor()
        self.version = None

    def begin(self):
        def follow():
            version = self.subscriber.wait(after=self.version)
            return self.subscriber.update(self.model.state_dict(), version)

        self.updating = self.thread.submit(follow)

    def is_fetching(self, version):
        progress = self.subscriber.progress()
        return progress is not None and progress.version == version

    def finish(self):
        self.version = self.updating.result(200)
        return self.version

    def stats(self):
        return self.subscriber.stats()

    @torch.no_grad()
    def compare(self):
        """The logits are those of the same replica, loaded by PyTorch from gathered tensors."""
        logits, saved = self.model(TOKENS).logits, torch.load(f"{folder.name}/{self.version}")
        for name, ours in self.model.state_dict().items():
            theirs = saved["state"][name]
            if isinstance(ours, DTensor):
                theirs = distribute_tensor(theirs, self.mesh, ours.placements, src_data_rank=None)
            ours.copy_(theirs)
        assert torch.equal(logits, self.model(TOKENS).logits)
        # Sums over ranks round otherwise than the trainer's own.
        torch.testing.assert_close(logits, saved["logits"], atol=1e-3, rtol=1e-3)
        return logits.sum().item()


def finish(version, *replicas):
    assert [it("finish") for it in replicas] == [[version] * TP] * len(replicas)
    sums.extend({it for replica in replicas for it in replica("compare")})


def follow(version, *replicas):
    for replica in replicas:
        replica("begin")
    trainers("step", version)
    finish(version, *replicas)


def tc(command):
    subprocess.run(["tc", "qdisc", *command.split()], check=True)


subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
sums, trainers = [], Crew(Trainer, 2)
first, second = Crew(Reader, TP, "first"), Crew(Reader, TP, "second")
follow(1, first, second)
follow(2, first, second)

# The first replica dies while it relays to the second. The cap keeps both in mid-update.
trainers("step", 3)
tc(f"add dev lo root tbf rate {400 if MODEL else 8}mbit burst 128kb latency 20ms")
for replica in first, second:
    replica("begin")
    while not all(replica("is_fetching", 3)):
        time.sleep(0.01)
first.kill()
tc("delete dev lo root")
finish(3, second)
assert any(it.relays_replaced for it in second("stats"))

late = Crew(Reader, TP, "late")
late("begin")
assert late("finish") == [3] * TP
assert late("compare") == sums[-1:] * TP
assert all(it.from_trainers == 0 < it.from_relays for it in late("stats"))

# The trainer dies, and comes back from the checkpoint of version 1, with three ranks.
trainers.kill()
trainers = Crew(Trainer, 3, 1)
follow(2, second, late)
follow(3, second, late)
assert len(sums) == len(set(sums)) == 5, sums
for crew in trainers, second, late:
    crew.kill()
print("passed")
