"""An index means what it does in NumPy and PyTorch, or is refused."""

import random
import warnings

import numpy as np
import pytest
import torch

import tensorlane as tl

ARRAY = np.arange(3 * 4 * 3 * 2).reshape(3, 4, 3, 2)
TENSOR = torch.from_numpy(ARRAY)


def random_expression(choose, as_array):
    def position():
        return choose([0, 1, 1, -1, -2, 2, 3, -5])

    def bound():
        return choose([None, None, position(), position(), 2**70, -(2**70), 2**63 - 1])

    def rows():
        return [choose([0, 1, -1]) for _ in range(choose([0, 1, 2, 2, 3]))]

    makers = [
        *[position, lambda: slice(None), rows] * 4,
        *[lambda: slice(bound(), bound(), choose([None, 1, 2, -1, -2, 2**70]))] * 3,
        lambda: ...,
        lambda: None,
        lambda: choose([True, False, 2**63, -(2**63), 0.0, "0", b"\0", {0}]),
        lambda: tuple(rows()),
        lambda: range(choose([0, 1]), 2),
        lambda: as_array(np.array(position())),
        lambda: as_array(np.array(choose([0, 1]), choose([bool, np.uint8, np.int32]))),
        lambda: as_array(np.array(rows(), choose([np.int64, np.int32]))),
        lambda: as_array(np.array([1, 0, 1], choose([bool, np.uint8]))),
        lambda: as_array(np.array([1, 0]).reshape(choose([(2, 1), (1, 2)]))),
        lambda: [as_array(np.array(it)) for it in rows()],
        lambda: [True, False, True],
    ]
    items = [choose(makers)() for _ in range(choose([1, 1, 2, 2, 3, 3, 4]))]
    if choose(range(6)) == 0:
        grid = np.ix_(*[np.array(rows(), int) for _ in range(choose([2, 2, 3]))])
        for at, axis in zip(sorted(choose(range(3)) for _ in grid), grid, strict=True):
            items.insert(at, as_array(axis))
        items = items[:4]
    return items[0] if len(items) == 1 and choose([False, True]) else tuple(items)


def is_beyond_torch(expression):
    """It has no negative steps, and wraps the huge ones."""
    items = expression if isinstance(expression, tuple) else (expression,)
    return any(isinstance(it, slice) and not 0 < (it.step or 1) < 9 for it in items)


@pytest.mark.parametrize(("whole", "as_array"), [(ARRAY, np.asarray), (TENSOR, torch.from_numpy)])
def test_a_random_expression_gives_what_the_framework_gives_or_is_refused(pair, whole, as_array):
    a, _ = pair
    a.publish("w", whole)
    ours, choose, accepted = a.register(whole), random.Random(1).choice, 0
    for _ in range(6000):
        expression = random_expression(choose, as_array)
        if whole is TENSOR and is_beyond_torch(expression):
            continue
        try:
            got = np.asarray(ours[expression])
        except tl.InvalidArgument:
            continue
        accepted += 1
        with warnings.catch_warnings(action="ignore"):
            expected = np.asarray(whole[expression])
        fetched = np.asarray(a.fetch("a", "w", select=expression))
        for result in got, fetched:
            assert (result.shape, result.tolist()) == (expected.shape, expected.tolist()), (
                expression
            )
    assert accepted > 800


@pytest.mark.parametrize(
    "expression",
    [
        np.s_[0, [3, 1]],
        np.s_[:, [3, 1], 0],
        np.s_[[2, 0], :, 1],
        np.s_[-(2**70) : 2**70, np.array(1)],
        (slice(None), *np.ix_([3, 1], [2, 0, 2])),
    ],
    ids=str,
)
def test_what_both_frameworks_agree_on_is_accepted(move, expression):
    np.testing.assert_array_equal(
        np.asarray(move(ARRAY)[expression]), ARRAY[expression], strict=True
    )


@pytest.mark.parametrize(
    ("expression", "name"),
    [
        (np.s_[[0, 1], [2, 3]], "several lists"),
        (np.s_[0, :, [2, 1]], "move its axis"),
        (np.s_[:, None], "None"),
        (np.ones(3, bool), "mask"),
        ([True, False, True], "mask"),
        (torch.tensor(True), "mask"),
        (torch.ones(3, dtype=torch.uint8), "mask"),
        ([torch.tensor(0), torch.tensor(1)], "tuple"),
        (np.zeros((2, 2), int), "one row"),
    ],
    ids=str,
)
def test_what_would_mean_something_else_is_refused_by_name(pair, move, expression, name):
    with pytest.raises(tl.InvalidArgument, match=name):
        pair[1].fetch("a", "w", select=expression, timeout=0)
    with pytest.raises(tl.InvalidArgument, match=name):
        move(ARRAY)[expression]


@pytest.mark.parametrize(
    ("pool", "indices"),
    [
        (ARRAY, torch.ones(3, dtype=torch.uint8)),
        (TENSOR, np.ones(3, np.uint8)),
        (TENSOR, list(torch.ones(3, dtype=torch.bool))),
    ],
)
def test_what_is_a_mask_to_pytorch_is_no_list_of_pages(pool, indices):
    with pytest.raises(tl.InvalidArgument, match="mask"):
        tl.pages(pool, indices)


def test_pages_have_an_order_and_count_what_their_framework_counts():
    assert np.array_equal(tl.pages(TENSOR, list(torch.tensor([2, 0]))), ARRAY[[2, 0]])
    with pytest.raises(tl.InvalidArgument, match="set"):
        tl.pages(ARRAY, {2, 0})
    with pytest.raises(tl.InvalidArgument, match="pairs"):
        tl.pages(torch.zeros(2, 4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2), [0, 1], axis=1)
