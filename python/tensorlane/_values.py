"""Bundles, and descriptions of values."""

import enum
import json
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final

from ._errors import InvalidArgument


class Latest(enum.Enum):
    """The type of `LATEST`."""

    LATEST = enum.auto()

    def __repr__(self) -> str:
        return "tensorlane.LATEST"


LATEST: Final = Latest.LATEST
"""As the `step` of a fetch: the highest version that is published, or else the next."""

# The entry of metadata in which the `_metadata` of a PyTorch `state_dict()` travels, as JSON.
_MODULES = "tensorlane.state_dict"


class Bundle:
    """A list or a dict of values, with string metadata.

    It is a real `list` or `dict`, as `members` is. A value that was sent with metadata arrives as
    a `Bundle`, and one that is given as `out` takes the sender's metadata.
    """

    metadata: dict[str, str]

    def __new__(
        cls, members: Sequence[Any] | Mapping[Any, Any], metadata: Mapping[str, str] | None = None
    ) -> "Bundle":
        if isinstance(members, Mapping):
            return dict.__new__(_Map)
        if isinstance(members, list | tuple):
            return list.__new__(_List)
        raise InvalidArgument(f"members are a list or a dict, not a {type(members).__name__}")

    def __init__(
        self, members: Sequence[Any] | Mapping[Any, Any], metadata: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(members)  # type: ignore[call-arg]
        self.metadata = dict(metadata or {})
        if not all(isinstance(text, str) for entry in self.metadata.items() for text in entry):
            raise InvalidArgument(f"metadata maps strings to strings, unlike {metadata!r:.200}")
        if (modules := _modules_of(members)) is not None:
            self._metadata = modules

    @property
    def members(self) -> Any:
        """The members, as a plain list or dict."""
        return dict(self) if isinstance(self, dict) else list(self)  # type: ignore[call-overload]

    def __repr__(self) -> str:
        return f"tensorlane.Bundle({self.members!r}, metadata={self.metadata!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Bundle, (self.members, self.metadata), dict(vars(self))

    if TYPE_CHECKING:

        def __getitem__(self, member: str | int, /) -> Any: ...
        def __len__(self) -> int: ...


class _Map(Bundle, dict[Any, Any]):
    pass


class _List(Bundle, list[Any]):  # type: ignore[misc]
    pass


def _modules_of(container: object) -> Any:
    """The versions of the modules in a `state_dict()`, by which `load_state_dict` reads it."""
    if not isinstance(container, Mapping) or "_metadata" in container:
        return None
    return getattr(container, "__dict__", {}).get("_metadata")


def metadata_of(container: object) -> Collection[tuple[str, str]]:
    """The entries of metadata that a container is sent with."""
    entries = container.metadata if isinstance(container, Bundle) else {}
    if _MODULES in entries:
        raise ValueError(f"the name {_MODULES!r} is reserved")
    if (modules := _modules_of(container)) is not None:
        text = json.dumps(modules, separators=(",", ":"), default=repr, skipkeys=True)
        if not isinstance(modules, dict) or json.loads(text) != modules:
            raise ValueError("its `_metadata` holds more than JSON can")
        entries = {**entries, _MODULES: text}
    return entries.items()


def _pop_modules(entries: dict[str, str]) -> Any:
    """Takes out what `metadata_of` has put in. What only looks like it stays."""
    try:
        modules = json.loads(entries[_MODULES])
    except (KeyError, ValueError, RecursionError):
        return None
    if not isinstance(modules, dict):
        return None
    del entries[_MODULES]
    return OrderedDict(modules)


def with_metadata(members: Any, entries: dict[str, str]) -> object:
    """What a list or dict arrives as, if it comes with metadata."""
    modules = _pop_modules(entries) if isinstance(members, dict) else None
    container: Any = Bundle(members, entries) if entries else OrderedDict(members)
    if modules is not None:
        container._metadata = modules
    return container


def takes_metadata(out: Any, entries: dict[str, str]) -> bool:
    """Gives `out` the metadata of the value that has filled it. False if it has no room for it."""
    modules = _pop_modules(entries) if isinstance(out, Mapping) else None
    if isinstance(out, Bundle):
        out.metadata = entries
    elif entries:
        return False
    if modules is None:
        return True
    if isinstance(out, Bundle | OrderedDict):
        vars(out)["_metadata"] = modules
        return True
    # A module with no entry counts as being at its first version.
    return all(entry == {"version": 1} for entry in modules.values())


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A tensor without its bytes."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True, slots=True)
class Description:
    """What a fetch would return."""

    step: int
    """The version."""
    structure: Any
    """The value's lists, dicts, metadata and plain values, with a `TensorSpec` for each tensor."""
    nbytes: int
    """The bytes of all its tensors."""
