"""The samples of a request with `n`, which reach an engine as requests with one prompt."""

import re
from typing import Any


def sample_of(request: Any) -> tuple[str, int] | None:
    """The id of the request that this is a sample of, and its number, as vLLM writes them."""
    found = re.fullmatch(r"([0-9]{1,9})_(.+)", request.request_id)
    return (found[2], int(found[1])) if found else None
