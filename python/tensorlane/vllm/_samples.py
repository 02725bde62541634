"""The samples of a request with `n`, which reach an engine as requests with one prompt."""

import re
from typing import Any


def are_spread(config: Any) -> bool:
    """Whether they may go to several engines. In a dense model's engine, only its id shows that."""
    return re.search(r"_dp[0-9]+$", config.kv_transfer_config.engine_id) is not None


def sample_of(request: Any) -> tuple[str, int] | None:
    """The id of the request that this is a sample of, and its number, as vLLM writes them.

    An id that a client has chosen can look the same.
    """
    found = re.fullmatch(r"([0-9]{1,9})_(.+)", request.request_id)
    return (found[2], int(found[1])) if found else None
