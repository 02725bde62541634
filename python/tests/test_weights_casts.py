"""Weight sync in one process: casts, against those of PyTorch."""

import ml_dtypes
import numpy as np
import pytest
import torch

from weights_job import matrix, publish, read

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
FLOATS += [torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def samples(dtype):
    """Every code of a small type. For a wide one, each tie of the others, and its neighbours."""
    if dtype.itemsize <= 2:
        return torch.arange(1 << 16).to(torch.int16).view(dtype)
    lows = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    floats = (torch.arange(1 << 16)[:, None] << 16 | lows).to(torch.int32).view(torch.float32)
    if dtype == torch.float32:
        return floats.flatten()
    return torch.cat([floats.double().flatten() * it for it in (1, 1 + 2**-40, 1 - 2**-40)])


def assert_same_bits(ours, theirs):
    """Which NaN PyTorch gives depends on the processor."""
    are_nans = (ours.double().isnan() & theirs.double().isnan()).flatten()
    ours, theirs = (it.view(torch.uint8).view(-1, it.itemsize) for it in (ours, theirs))
    assert ((ours != theirs).any(1) & ~are_nans).nonzero()[:5].tolist() == []


class TestCasts:
    @pytest.mark.parametrize("source", FLOATS, ids=str)
    def test_a_readers_type_gives_torchs_bits_and_the_narrower_travels(self, job, source):
        tensor, reader = samples(source), job.reader()
        job.rank(0, 1).publish({"w": tensor}, 1)
        for dtype in FLOATS:
            before, out = reader.stats().from_trainers, torch.empty_like(tensor, dtype=dtype)
            reader.update({"w": out})
            assert_same_bits(out, tensor.to(dtype))
            assert reader.stats().from_trainers - before == min(out.nbytes, tensor.nbytes)

    @pytest.mark.parametrize("copy", [True, False])
    @pytest.mark.parametrize("dtype", [torch.float64, "bfloat16", np.float16, "float8_e4m3fn"])
    def test_a_publishers_type_comes_first_and_is_for_floats_only(self, job, dtype, copy):
        name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
        tensor, reader = torch.randn(700, 900).T * 100, job.reader()
        job.rank(0, 1, dtype=dtype).publish({"w": tensor, "ids": torch.arange(9)}, 1, copy=copy)
        assert [it.dtype for it in reader.describe().values()] == [name, "int64"]
        for wanted in FLOATS[1:6]:
            out = {"w": torch.empty(900, 700, dtype=wanted), "ids": torch.zeros(9, dtype=int)}
            reader.update(out)
            assert_same_bits(out["w"], tensor.to(getattr(torch, name)).to(wanted).contiguous())
            assert out["ids"].tolist() == list(range(9))

    def test_a_relay_of_a_wider_type_passes_on_the_narrow_one(self, job):
        whole = matrix(1)
        publish(job.ranks(2, dtype="bfloat16"), whole, 1)
        first, second = job.reader(), job.reader()
        for reader in first, second:
            assert np.array_equal(read(reader, whole), whole.astype(ml_dtypes.bfloat16))
        assert second.stats().from_relays == second.stats().saved == whole.nbytes / 2
