"""What a server with NixlConnector runs first."""

import os

# NIXL crashes if conda-forge's torch is loaded before it.
from nixl_cu12 import _api

if os.environ.get("NIXL_WITHOUT_THREADS"):
    usual = _api.nixl_agent_config.__init__

    def without_threads(self: object, **options: object) -> None:
        usual(self, **options | {"enable_prog_thread": False, "num_threads": 0})

    _api.nixl_agent_config.__init__ = without_threads
