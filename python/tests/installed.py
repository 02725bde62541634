"""Checks an installation in an environment that has nothing else.

scripts/test-python and scripts/test-wheel run it. With the argument `bare`, the machine must lack
libibverbs and UCX.
"""

import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

import tensorlane as tl

package = Path(tl.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert importlib.util.find_spec("numpy") is None
assert all("extra ==" in it for it in importlib.metadata.requires("tensorlane"))
assert all((package / it).exists() for it in ("py.typed", "_native.pyi", "_native.abi3.so"))

with tl.Worker("a") as a, tl.Worker("b") as b:
    a.add_peer("b", b.address)
    a.send("b", "x", b"x" * 1_000_000)
    assert bytes(b.recv("a", "x")) == b"x" * 1_000_000
    rejected = a.route("b").rejected
assert not any("not compiled in" in reason for reason in rejected.values()), rejected

try:
    tl.Worker("c", transports=["ucx"]).close()
    rejected["ucx"] = "usable"
except tl.FailedPrecondition as error:
    rejected["ucx"] = str(error)
for name, library in ("rdma", "libibverbs"), ("ucx", "libucp"):
    assert (library in rejected[name]) == (sys.argv[1:] == ["bare"]), rejected[name]

version = subprocess.check_output([Path(sys.prefix, "bin/tensorlane"), "--version"], text=True)
assert version == f"tensorlane {tl.__version__}\n"
print("installed:", {name: rejected[name] for name in ("rdma", "ucx")})
