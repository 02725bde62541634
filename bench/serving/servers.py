"""Real vLLM servers on the stand-in platform, and the proxy's part between two of them."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorlane

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tensorlane"
PYTHON = CACHE / "vllm/bin/python"
_PATH = [Path(tensorlane.__file__).parents[1], Path(__file__).parents[2] / "python/vllm-stand-in"]
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(map(str, _PATH)),
    "TENSORLANE_SECRET": os.urandom(16).hex(),
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CACHE_ROOT": str(CACHE / "vllm/cache"),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",
}
_FLAGS = [
    *("--host", "127.0.0.1", "--enforce-eager", "--served-model-name", "model"),
    *("--dtype", "float32", "--max-model-len", "2048", "--max-num-seqs", "8"),
    *("--block-size", "32", "--kv-cache-memory-bytes", str(256 << 20)),
]
# The only network is this namespace's loopback.
_PORTS = itertools.count(8100)
_PATIENCE = 600


class Failed(Exception):
    """A server's answer was an error."""


def connector(policy: str = "fail", role: str = "kv_both", **options: object) -> list[str]:
    """The flags for tensorlane's connector."""
    config = {
        "kv_connector": "TensorlaneConnector",
        "kv_role": role,
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": options,
    }
    return ["--kv-transfer-config", json.dumps(config)]


class Server:
    """`vllm serve`, in a process group of its own. Later flags replace the usual ones."""

    def __init__(
        self, model: object, flags: Sequence[str] = (), env: Mapping[str, str] | None = None
    ) -> None:
        self.port = next(_PORTS)
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", model, "--port", self.port]
        self._process = subprocess.Popen(
            [*map(str, command), *_FLAGS, *flags],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env={**os.environ, **ENVIRONMENT, **(env or {})},
            start_new_session=True,
        )
        self.group = self._process.pid

    @property
    def log(self) -> str:
        return os.pread(self._log.fileno(), 1 << 26, 0).decode(errors="replace")

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.call("health")
                return
            time.sleep(0.2)
        raise Failed(f"the server did not start:\n{self.log[-20000:]}")

    def signal(self, number: int) -> None:
        """To each of its processes."""
        os.killpg(self.group, number)

    def kill(self) -> None:
        if self._process.returncode is None:
            self.signal(signal.SIGKILL)
            self._process.wait()

    def close(self) -> None:
        self.kill()
        self._log.close()

    def call(self, route: str, body: object = None, timeout: float = _PATIENCE) -> str:
        """A GET, or with a `body`, a POST. Running out of time aborts the request."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"{self.url}/{route}", data, {"Content-Type": "application/json"}
        )
        try:
            with urllib.request.urlopen(request, timeout=timeout) as reply:
                return str(reply.read().decode())
        except urllib.error.HTTPError as error:
            with error:
                raise Failed(f"{error.code}: {error.read().decode()}") from None

    def complete(self, prompt: object, timeout: float = _PATIENCE, **fields: object) -> Any:
        body = {"prompt": prompt, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
        return json.loads(self.call("v1/completions", body | fields, timeout))

    def prefill(self, prompt: object, **fields: Any) -> Any:
        """What a proxy does first. It gives the `kv_transfer_params` for decode."""
        fields |= {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        return self.complete(prompt, **fields)["kv_transfer_params"]

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series of `vllm:NAME` that have these labels."""
        rows = re.findall(rf"^vllm:{name}{{(.*)}} (\S+)$", self.call("metrics"), re.MULTILINE)
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(float(total) for text, total in rows if all(it in text for it in wanted))
