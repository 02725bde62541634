"""Weight sync in one process: any layout to any layout."""

import numpy as np
import pytest
import torch

import tensorlane as tl
from conftest import eventually
from tensorlane.weights import Shard
from weights_job import matrix, publish, read


class TestLayouts:
    @pytest.mark.parametrize("transport", ["shm", "tcp", "quic", "ucx"])
    def test_each_reader_gets_just_its_columns_from_all_owners(self, new_job, transport):
        job, whole = new_job(transports=[transport]), matrix(1)
        publish(ranks := job.ranks(3), whole, 1)
        for columns in np.s_[:1], np.s_[1:700], np.s_[700:]:
            reader, out = job.reader(), np.zeros_like(whole[:, columns], order="F")
            assert reader.update({"w": Shard(out, (0, columns.start or 0))}) == 1
            assert np.array_equal(out, whole[:, columns])
            assert reader.stats().from_trainers == out.nbytes
        eventually(lambda: sum(it.stats().sent for it in ranks) == whole.nbytes)

    def test_scalars_empty_tensors_and_any_subset_of_the_names(self, job):
        state = {"step": np.array(7), "none": np.zeros((0, 3)), "mask": np.ones(5, bool)}
        job.rank(0, 1).publish(state, 0)
        reader, out = job.reader(), {"none": np.zeros((0, 3)), "step": np.array(0)}
        assert (reader.update(out), out["step"], reader.update({})) == (0, 7, 0)
        described = reader.describe()
        assert (described.version, list(described)) == (0, list(state))
        assert described["mask"] == tl.TensorSpec("bool", (5,), 5)

    def test_a_replicated_tensor_is_read_once_with_the_load_spread(self, job):
        ranks, whole = job.ranks(2), matrix(1)
        for rank in ranks:
            rank.publish({"w": whole}, 1)
        assert np.array_equal(read(job.reader(), whole), whole)
        eventually(lambda: sum(it.stats().sent for it in ranks) == whole.nbytes)
        assert all(it.stats().sent > whole.nbytes / 3 for it in ranks)

    def test_thousands_of_small_boxes_go_to_shuffled_places(self, job):
        whole, order = matrix(1, (20_000, 3)), np.random.default_rng(0).permutation(20_000)
        rows = [Shard(whole[at : at + 1], (at, 0), whole.shape) for at in range(len(whole))]
        job.rank(0, 1).publish({"w": rows}, 1)
        for reader in job.reader(), job.reader():
            out = np.zeros_like(whole)
            boxes = [Shard(out[at : at + 1], (row, 0)) for at, row in enumerate(order)]
            reader.update({"w": boxes})
            assert np.array_equal(out, whole[order])
        assert reader.stats().from_relays == whole.nbytes

    @pytest.mark.parametrize("tied_out", [True, False])
    @pytest.mark.parametrize("tied_state", [True, False])
    def test_tied_weights_are_kept_once_and_travel_once(self, job, tied_state, tied_out):
        whole, rank, reader = matrix(1), job.rank(0, 1), job.reader()
        rank.publish({"embed": whole, "head": whole if tied_state else whole.copy()}, 1)
        embed = np.zeros_like(whole)
        head = embed if tied_out else embed.copy()
        reader.update({"head": head, "embed": embed})
        assert np.array_equal(embed, whole)
        assert np.array_equal(head, whole)
        assert rank.stats().snapshot_bytes == (1 if tied_state else 2) * whole.nbytes
        assert reader.stats().from_trainers == (1 if tied_state or tied_out else 2) * whole.nbytes

    def test_an_out_that_ties_what_differs_is_refused(self, job):
        job.rank(0, 1).publish({"embed": np.ones(4), "head": np.arange(4.0)}, 1)
        with pytest.raises(tl.InvalidArgument, match=r'"embed" and "head" share memory'):
            job.reader().update(dict.fromkeys(["embed", "head"], np.zeros(4)))

    def test_a_plan_lasts_until_either_layout_changes(self, job):
        ranks, reader, whole = job.ranks(2), job.reader(), matrix(1, (8, 8))
        for version in 1, 2:
            publish(ranks, whole, version)
            read(reader, whole)
        assert reader.stats().plans == 1
        ranks[0].publish({"w": Shard(whole[:, :3], (0, 0), (8, 8))}, 3)
        ranks[1].publish({"w": Shard(whole[:, 3:], (0, 3), (8, 8))}, 3)
        assert np.array_equal(read(reader, whole), whole)
        assert reader.stats().plans == 2

    def test_autograd_sees_an_update_as_an_in_place_change(self, job):
        job.rank(0, 1).publish({"w": torch.ones(3)}, 1)
        weight = torch.nn.Parameter(torch.zeros(3))
        loss = (weight * weight).sum()
        job.reader().update({"w": weight})
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()
