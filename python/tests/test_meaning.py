"""What a value means beyond its bytes, dtype and shape either arrives or is refused by name."""

import collections
import copy
import pickle
import types
import warnings

import jax
import numpy as np
import pytest
import scipy.sparse
import torch

import tensorlane as tl


def having(value, **attributes):
    for name, attribute in attributes.items():
        setattr(value, name, attribute)
    return value


class Array(np.ndarray):
    pass


class Meters(np.ndarray):
    unit = "m"


class Slotted(np.ndarray):
    __slots__ = ("scale",)


class Packed(torch.nn.Parameter):
    pass


class Labelled:
    def __init__(self):
        self.values, self.coords = np.ones(2), {"time": [1, 2]}

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)


class Batch(list):
    pass


class Attributes(dict):
    def __init__(self, **members):
        super().__init__(members)
        self.__dict__ = self


class Dataset(collections.abc.Mapping):
    def __init__(self, **members):
        self._members = members

    def __getitem__(self, name):
        return self._members[name]

    def __iter__(self):
        return iter(self._members)

    def __len__(self):
        return len(self._members)


def packed(**state):
    return having(Packed(torch.ones(2, dtype=torch.uint8), requires_grad=False), **state)


ONES = torch.ones(2, 2)
REFUSED = [
    ("mask", lambda: np.ma.masked_equal([1, 2], 2)),
    ("`_unit`", lambda: having(np.ones(2).view(Array), _unit="m")),
    ("`unit`", lambda: np.ones(2).view(Meters)),
    ("`scale`", lambda: having(np.ones(2).view(Slotted), scale=2)),
    ("structured", lambda: np.ones(2, [(f"field{n}", "f4") for n in range(200)])),
    ("structured", lambda: np.rec.array([(1, 2.0)])),
    (r"datetime64\[s\]", lambda: np.ones(2, "M8[s]")),
    (r"datetime64\[s\]", lambda: np.datetime64(1, "s")),
    (r"timedelta64\[s\]", lambda: np.timedelta64(1, "s")),
    ("metadata.*`enum`", lambda: np.ones(2, np.dtype("i4", metadata={"enum": {"red": 1}}))),
    ("sparse", lambda: scipy.sparse.eye_array(2).tocsr()),
    ("dok_array", lambda: scipy.sparse.dok_array((2, 2))),
    ("sparse_coo", ONES.to_sparse),
    ("sparse_csr", ONES.to_sparse_csr),
    ("mkldnn", ONES.to_mkldnn),
    ("meta", lambda: ONES.to("meta")),
    ("quantized", lambda: torch.quantize_per_tensor(ONES, 0.1, 0, torch.qint8)),
    ("nested", lambda: torch.nested.nested_tensor([ONES, ONES[:1]])),
    ("nested", lambda: torch.nested.nested_tensor([ONES, ONES[:1]], layout=torch.jagged)),
    ("uint4", lambda: torch.empty(2, dtype=torch.uint4)),
    ("MaskedTensor", lambda: torch.masked.masked_tensor(ONES, ONES > 0)),
    ("uninitialized", torch.nn.UninitializedParameter),
    ("`quant_state`", lambda: packed(a=1, b=1, c=1, d=1, quant_state=object())),
    ("PackedSequence", lambda: torch.nn.utils.rnn.pack_sequence([ONES])),
    ("named tuple.*`values`", lambda: ONES.max(0)),
    ("`lengths`", lambda: having(Batch([ONES]), lengths=[2])),
    ("`epoch`", lambda: having(collections.OrderedDict(w=ONES), epoch=3)),
    ("`epoch`", lambda: having(collections.UserDict(w=ONES), epoch=3)),
    ("`epoch`", lambda: having(tl.Bundle([ONES]), epoch=3)),
    ("`_metadata`", lambda: having(collections.OrderedDict(), _metadata={"": {"at": ONES}})),
    ("`attrs`", lambda: having(Dataset(w=ONES), attrs={"title": "x"})),
    ("`coords`", Labelled),
    ("PRNGKey", lambda: jax.random.key(0)),
]


@pytest.mark.parametrize(("name", "make"), REFUSED, ids=[name for name, _ in REFUSED])
def test_meaning_that_cannot_travel_is_refused_in_one_short_message(pair, name, make):
    a, _ = pair
    with warnings.catch_warnings(action="ignore"):
        value = make()
    for call in (
        lambda: a.send("b", "x", value),
        lambda: a.publish("x", {"w": [value]}),
        lambda: a.recv("b", "x", out=value, timeout=0),
    ):
        with pytest.raises(tl.InvalidArgument, match=name) as raised:
            call()
        assert len(str(raised.value)) < 300
        assert "\n" not in str(raised.value)
    assert a.pending() == []


def test_a_pool_with_a_mask_has_no_pages_and_cannot_be_registered(pair):
    for call in lambda it: tl.pages(it, [0]), pair[0].register, lambda it: tl.pages(ONES, it):
        with pytest.raises(tl.InvalidArgument, match="mask"):
            call(np.ma.masked_equal([0, 1], 1))


HARMLESS = {
    "a bare subclass": lambda: np.ones(2).view(Array),
    "an unpickled array": lambda: pickle.loads(pickle.dumps(np.ones(2))),
    "a marked parameter": lambda: having(torch.nn.Parameter(torch.ones(2)), is_expert=True),
    "a parameter that is not packed yet": lambda: packed(quant_state=None, loader=print),
    "a buffer": lambda: torch.nn.Buffer(torch.ones(2)),
    "a tuple": lambda: (np.ones(2),),
    "a list's subclass": lambda: Batch([np.ones(2)]),
    "a defaultdict": lambda: collections.defaultdict(list, w=np.ones(2)),
    "a UserDict": lambda: collections.UserDict(w=np.ones(2)),
    "a ChainMap": lambda: collections.ChainMap({"w": np.ones(2)}),
    "members as attributes": lambda: Attributes(mask=np.ones(2)),
    "a mapping": lambda: Dataset(w=np.ones(2)),
    "a state_dict": lambda: torch.nn.BatchNorm1d(2).state_dict(),
}


@pytest.mark.parametrize("make", HARMLESS.values(), ids=HARMLESS)
def test_a_class_that_adds_no_meaning_is_a_value_and_an_out(move, make):
    out = make()
    assert move(make(), out=out) is out


def test_a_memmap_is_a_value_and_an_out(move, tmp_path):
    mapped = np.memmap(tmp_path / "file", np.uint8, "w+", shape=4)
    move(b"page", out=mapped)
    assert bytes(move(mapped[1:])) == b"age"


def test_the_versions_in_a_state_dict_arrive_and_can_be_passed_on(move):
    state = torch.nn.Sequential(torch.nn.BatchNorm1d(2)).state_dict()
    assert state._metadata["0"] == {"version": 2}
    received = move(move({"model": state}))["model"]
    assert (type(received), received._metadata) == (type(state), state._metadata)

    bundle = copy.copy(move(tl.Bundle(state, {"epoch": "3"})))
    assert (bundle.metadata, bundle._metadata) == ({"epoch": "3"}, state._metadata)
    for out in dict(state), collections.OrderedDict(state):
        assert move(state, out=copy.deepcopy(out))._metadata == state._metadata


def test_a_plain_dict_is_filled_and_returned_if_no_module_has_a_version(move):
    out = dict(torch.nn.Linear(2, 2).named_parameters())
    assert move(torch.nn.Linear(2, 2).state_dict(), out=out) is out


@pytest.mark.parametrize("as_list", [list, tuple, Batch, tl.Bundle])
@pytest.mark.parametrize(
    "as_map", [dict, collections.OrderedDict, types.MappingProxyType, tl.Bundle]
)
def test_metadata_arrives_at_every_depth_whatever_the_out(move, as_map, as_list):
    inner, array = tl.Bundle([np.ones(2)], {"part": "1"}), np.zeros(2)
    out = as_map({"k": as_list([as_list([array])])})
    result = move(tl.Bundle({"k": [inner]}, {"request": "7"}), out=out)
    assert (result.metadata, result["k"][0].metadata) == ({"request": "7"}, {"part": "1"})
    assert result["k"][0][0] is array
    assert array.all()
