"""States and numbers, as the native module takes them."""

import operator
import sys
from collections.abc import Mapping
from typing import Any

from .._errors import InvalidArgument


def members(state: Mapping[str, Any], what: str) -> dict[str, Any]:
    """`state`, with each DTensor replaced by this rank's shards of it."""
    if not isinstance(state, Mapping):
        raise InvalidArgument(
            f"`{what}` is a dict of tensors, such as a `state_dict()`, not {type(state).__name__}"
        )
    module = sys.modules.get("torch.distributed.tensor")
    if not hasattr(module, "DTensor"):
        return dict(state)
    from ._dtensor import expand

    return {name: expand(name, member) for name, member in state.items()}


def number(value: Any, what: str, bits: int = 64) -> int:
    try:
        if not isinstance(value, bool) and 0 <= (integer := operator.index(value)) < 2**bits:
            return integer
    except TypeError:
        pass
    raise InvalidArgument(f"`{what}` is an integer from 0 to 2**{bits} - 1, not {value!r:.80}")


def optional_number(value: Any, what: str) -> int | None:
    return None if value is None else number(value, what)
