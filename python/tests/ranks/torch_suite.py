"""Runs PyTorch's own `distributed_test.py` on a backend, with forked ranks for each test.

    python torch_suite.py tensorlane [unittest's arguments, such as -k send]

Every backend gets the tests that Gloo gets. There are three ranks, and `WORLD_SIZE=8` adds those
that need more. Run it in a network namespace with only loopback.
"""

import multiprocessing
import os
import sys
import unittest
from unittest import mock

import torch

backend = sys.argv.pop(1)
# The suite chooses its tests as it is imported, and reads the backend again as each one runs.
os.environ["BACKEND"] = "gloo"
os.environ.setdefault("WORLD_SIZE", "3")

from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

if backend == "tensorlane":
    import tensorlane.torch  # noqa: F401

    # Its collectives keep Gloo's names in a profile, so only these are its own.
    suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)
suite.BACKEND = backend
torch.set_num_threads(1)


class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    def _test_accumulate_gradients_no_sync(self, *args, **kwargs):
        # It builds no model for a backend whose name it does not know.
        with mock.patch.object(suite, "BACKEND", "gloo"):
            super()._test_accumulate_gradients_no_sync(*args, **kwargs)


unittest.main()
