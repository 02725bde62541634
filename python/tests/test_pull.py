"""A real model, from its cache folder to hosts made of namespaces, by the wheel's command."""

import json
import sys
from pathlib import Path

import pytest

from conftest import eventually
from hosts import SECRET, cap, run, traffic

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("only_loopback")]

COMMAND = Path(sys.executable).with_name("tensorlane")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWER = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
prompt = tokenizer("The capital of France is", return_tensors="pt")
print(tokenizer.decode(model(**prompt).logits[0, -1].argmax()))
"""


class Host:
    """A network, a /dev/shm and an empty Hugging Face cache of its own."""

    def __init__(self, start, number):
        setup = "mount -t tmpfs own /dev/shm && ip link set lo up && echo ready && exec cat"
        self.start, self.holder = start, start("unshare", "--net", "--mount", "sh", "-c", setup)
        self.holder.line()
        self.inside = ["nsenter", "--net", "--mount", f"--target={self.holder.pid}"]
        run(f"ip link add host{number} type veth peer name eth0 netns {self.holder.pid}")
        run(f"ip link set host{number} master switch up")
        cap(f"host{number}", 800)
        for step in f"ip address add 10.9.0.{number + 1}/24 dev eth0", "ip link set eth0 up":
            self.run(*step.split()).finish()

    def run(self, *command):
        env = {"TENSORLANE_SECRET": SECRET, "HF_HOME": "/dev/shm", "HF_HUB_CACHE": "/dev/shm"}
        return self.start(*self.inside, *command, env=env)

    def received(self):
        return traffic(self.holder.pid)[0]

    def sent(self):
        return traffic(self.holder.pid)[8]


@pytest.fixture
def served(start):
    """The server's host, its address, the model's size, and three more hosts."""
    import huggingface_hub

    snapshot = Path(huggingface_hub.hf_hub_download(MODEL, "config.json")).parent
    assert (snapshot / "model.safetensors").is_symlink()
    run("ip link add switch type bridge")
    run("ip link set switch up")
    origin, *others = (Host(start, number) for number in range(4))
    address = origin.run(COMMAND, "serve", snapshot, "--listen", "0.0.0.0:0").line().split()[-1]
    yield origin, address, sum(it.stat().st_size for it in snapshot.iterdir()), others
    for link in "switch", *(f"host{number}" for number in range(4)):
        run(f"ip link delete {link}")


def assert_loads(host, folder):
    assert host.run(sys.executable, "-c", ANSWER, folder).finish(quiet=False) == " Paris\n"


def test_smollm2_goes_to_three_hosts_and_loads_in_transformers_on_each(served, tmp_path):
    origin, address, size, hosts = served
    folders = {host: tmp_path / str(number) for number, host in enumerate(hosts)}
    pulls = [host.run(COMMAND, "pull", "--json", address, to) for host, to in folders.items()]
    assert [json.loads(it.finish())["moved"] >= size for it in pulls] == [True] * 3
    print(f"{origin.sent() / size:.2f} copies left the server")
    assert origin.sent() < 1.5 * size
    for host, folder in folders.items():
        assert_loads(host, folder)


def test_a_pull_of_smollm2_that_is_killed_at_80_percent_moves_under_30_again(served, tmp_path):
    _, address, size, (host, *_) = served
    first = host.run(COMMAND, "pull", address, tmp_path)
    eventually(lambda: host.received() >= 0.8 * size)
    first.kill()
    first.finish(-9)
    before = host.received()
    assert before < 0.9 * size
    assert not (tmp_path / "model.safetensors").exists()
    host.run(COMMAND, "pull", address, tmp_path).finish()
    print(f"killed at {before / size:.1%}; {(host.received() - before) / size:.1%} moved again")
    assert host.received() - before < 0.3 * size
    assert_loads(host, tmp_path)
