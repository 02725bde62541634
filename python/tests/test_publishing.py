import weakref

import numpy as np
import pytest

import tensorlane as tl
from conftest import LARGE, PATIENCE, eventually, kinds

CACHE = np.arange(2 * 6 * 4 * 3).reshape(2, 6, 4, 3)


@pytest.mark.parametrize(
    "select",
    [
        np.s_[:, [5, 0, 5], 1:3],
        np.s_[:, np.array([-1, 2], np.int32)],
        np.s_[..., ::-1],
        np.s_[-1],
        np.s_[1, np.int64(2), :, 0],
        np.s_[:, 4:100],
        np.s_[:, []],
        np.s_[:, range(1, 6, 2)],
        (),
    ],
    ids=str,
)
def test_a_selection_is_what_numpy_would_take(pair, select):
    a, b = pair
    a.publish("kv", CACHE)
    fetched = np.from_dlpack(b.fetch("a", "kv", select=select))
    np.testing.assert_array_equal(fetched, CACHE[select], strict=True)
    assert b.describe("a", "kv", select=select).structure.shape == fetched.shape


def test_each_list_from_ix_acts_on_its_own_axis(pair):
    a, b = pair
    a.publish("kv", CACHE)
    fetched = b.fetch("a", "kv", select=(0, *np.ix_([5, 1], range(4), [2, 0])))
    assert np.array_equal(np.asarray(fetched), CACHE[0][np.ix_([5, 1], range(4), [2, 0])])


@pytest.mark.parametrize(
    "select", [np.s_[2], np.s_[None], np.s_[::0], np.s_[0.5], True, np.ones(2, bool), "w"], ids=str
)
def test_a_bad_selection_is_refused(pair, select):
    a, b = pair
    a.publish("kv", CACHE)
    with pytest.raises(tl.InvalidArgument):
        b.fetch("a", "kv", select=(select,))


def test_only_the_selected_members_move(any_pair):
    a, b = any_pair
    weight = np.arange(LARGE).reshape(1024, -1)
    a.publish("model", {"w": weight, "skipped": weight, "layers": [weight, CACHE]})
    out = {"w": np.zeros((1024, 100), int), "layers": [np.zeros_like(CACHE)]}
    select = {"w": np.s_[:, 100:200], "layers": {1: None}}
    assert b.fetch("a", "model", select=select, out=out) is out
    assert np.array_equal(out["w"], weight[:, 100:200])
    assert np.array_equal(out["layers"][0], CACHE)
    assert sum(it.received_bytes for it in b.stats()) == out["w"].nbytes + CACHE.nbytes
    with pytest.raises(tl.NotFound, match="missing"):
        b.fetch("a", "model", select={"missing": ...})


def test_the_step_is_the_version_and_a_reader_may_ask_for_the_latest(pair):
    a, b = pair
    early = b.start_fetch("a", "w", step=tl.LATEST)
    assert early.step is None
    first = a.publish("w", np.array(1), step=1)
    assert (np.asarray(early.wait(PATIENCE)), early.step) == (1, 1)
    with a.publish("w", tl.Bundle({"x": [CACHE, None]}, {"epoch": "2"}), step=2) as second:
        described = b.describe("a", "w", step=tl.LATEST)
        assert (described.step, described.nbytes) == (2, CACHE.nbytes)
        assert described.structure == {"x": [tl.TensorSpec("int64", (2, 6, 4, 3), 1152), None]}
        assert described.structure.metadata == {"epoch": "2"}
        assert b.describe("a", "w", step=1).step == 1
    assert repr(second) == "<tensorlane.Publication 'w' of a, step 2, withdrawn>"
    assert np.asarray(b.fetch("a", "w", tl.LATEST)) == 1
    with pytest.raises(tl.NotFound):
        b.fetch("a", "w", step=2)
    with pytest.raises(tl.AlreadyExists):
        a.publish("w", None, step=first.step)


def test_a_publication_holds_its_value_until_it_is_withdrawn(pair):
    a, _ = pair
    value = np.ones(LARGE)
    alive, publication = weakref.ref(value), a.publish("w", value)
    del value
    assert alive() is not None
    publication.withdraw()
    publication.withdraw()
    eventually(lambda: alive() is None)
    assert a.pending() == []


def test_a_withdrawal_waits_for_a_reader_until_its_deadline(pair):
    a, b = pair
    publication = a.publish("w", tl.empty(LARGE, "uint8"))
    lease = b.fetch("a", "w", mapped=True)
    withdrawal = publication.start_withdraw()
    with pytest.raises(TimeoutError):
        withdrawal.wait(0.05)
    assert "published" in kinds(a)
    publication.withdraw(timeout=0.01)
    assert withdrawal.done()
    assert lease.nbytes == LARGE


def test_withdrawing_from_a_closed_worker_returns(pair):
    publication = pair[0].publish("w", CACHE)
    pair[0].close()
    publication.withdraw()
    assert pair[0].pending() == []
