"""PyTorch and JAX arrays, and other producers of DLPack."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tensorlane as tl
from conftest import LARGE, PATIENCE, eventually

FP8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]


def address(tensor):
    return np.asarray(tensor).__array_interface__["data"][0]


class Plain(torch.Tensor):
    """As in the versions of PyTorch that have only `__dlpack__`."""

    __dlpack_c_exchange_api__ = None


@pytest.mark.parametrize("cls", [torch.Tensor, Plain])
@pytest.mark.parametrize("name", ["float32", "int64", "complex64", "bfloat16", *FP8])
def test_torch_tensors_go_in_and_out_bit_for_bit_with_no_copy(pair, move, name, cls):
    dtype = getattr(torch, name)
    sent = torch.arange(256, dtype=torch.uint8).view(dtype).view(4, -1).as_subclass(cls)
    assert address(pair[0].register(sent)) == sent.data_ptr()
    received = move(sent.T)
    ours = torch.from_dlpack(received)
    assert (received.dtype, ours.dtype, ours.data_ptr()) == (name, dtype, address(received))
    assert torch.equal(ours.T.contiguous().view(torch.uint8), sent.view(torch.uint8))
    out = torch.empty_like(sent)
    assert move(sent, out=out) is out
    assert torch.equal(out.view(torch.uint8), sent.view(torch.uint8))
    assert tl.empty(2, dtype).dtype == name


def test_pairs_of_4_bit_floats_are_a_packed_type(move):
    sent = torch.arange(12, dtype=torch.uint8).view(3, 4)[:, 1:3].view(torch.float4_e2m1fn_x2)
    received = move(sent)
    assert (received.dtype, received.shape, received.nbytes) == ("packed_float4_e2m1fn", (3, 4), 6)
    ours = torch.from_dlpack(received)
    assert ours.dtype == sent.dtype
    assert ours.view(torch.uint8).tolist() == [[1, 2], [5, 6], [9, 10]]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_torch_scalars_and_empty_tensors_keep_their_shape(move, shape):
    assert torch.equal(torch.from_dlpack(move(torch.ones(shape))), torch.ones(shape))


def test_parameters_are_values_and_outs(move):
    ours, theirs = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    move(dict(ours.named_parameters()), out=dict(theirs.named_parameters()))
    assert torch.equal(ours(torch.ones(3)), theirs(torch.ones(3)))
    assert move(torch.ones(1, requires_grad=True).as_subclass(Plain)).shape == (1,)


def test_torch_tensors_are_indices(move):
    pool = torch.arange(8).view(4, 2)
    assert np.asarray(move(tl.pages(pool, torch.tensor([3, 0])))).tolist() == [[6, 7], [0, 1]]
    assert np.asarray(move(pool)[torch.tensor(1), np.int64(1)]) == 3


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise NotImplementedError


NOT_THEIR_MEMORY = {
    "conjugated": lambda: torch.tensor([1j]).conj(),
    "negated": lambda: torch.tensor([1j]).conj().imag,
    "sparse": lambda: torch.eye(3).to_sparse(),
    "meta": lambda: torch.empty(3, device="meta"),
    "wrapper": lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (3,), (1,), 5),
}


@pytest.mark.parametrize("make", NOT_THEIR_MEMORY.values(), ids=NOT_THEIR_MEMORY)
def test_a_torch_tensor_whose_memory_is_not_its_elements_is_refused(pair, make):
    with pytest.raises(tl.InvalidArgument):
        pair[0].send("b", "x", make())


def test_a_torch_source_is_freed_after_its_delivery_with_no_further_call(pair):
    a, b = pair
    memory = np.ones(LARGE)
    alive = weakref.ref(memory)
    a.send("b", "x", torch.from_numpy(memory))
    del memory
    assert alive() is not None
    receive = b.start_recv("a", "x")
    eventually(lambda: alive() is None)
    assert np.asarray(receive.wait(PATIENCE)).all()


@pytest.mark.parametrize("name", ["float32", "int32", "bfloat16", *FP8])
def test_jax_arrays_go_in_and_out_bit_for_bit_with_no_copy(pair, move, name):
    sent = jnp.arange(256, dtype=jnp.uint8).view(getattr(jnp, name)).reshape(4, -1)
    assert address(pair[0].register(sent)) == sent.unsafe_buffer_pointer()
    received = move(sent)
    ours = jnp.from_dlpack(received, copy=False)
    assert (received.dtype, ours.dtype) == (name, sent.dtype)
    assert ours.unsafe_buffer_pointer() == address(received)
    assert np.asarray(ours).tobytes() == np.asarray(sent).tobytes()
    assert tl.empty(2, getattr(jnp, name)).dtype == name


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_jax_array_is_sent_only_once_it_has_been_computed(move, dtype):
    square = jax.jit(lambda it: jax.lax.fori_loop(0, 30, lambda _, x: x @ x / 512, it))
    sent = square(jnp.ones((512, 512), dtype))
    assert (np.asarray(move(sent)) == 1).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_jax_array_is_immutable_and_so_no_out(pair, dtype):
    a, b = pair
    out = jnp.zeros(4, dtype)
    a.send("b", "x", jnp.ones(4, dtype))
    with pytest.raises(tl.InvalidArgument, match="read-only"):
        b.recv("a", "x", out=out)
    assert not out.any()


class Legacy:
    """A producer from before DLPack 1.0."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return 1, 0


class Copying(Legacy):
    def __dlpack__(self, **options):
        return self.array.__dlpack__(copy=True, **options)


class Broken(Legacy):
    def __dlpack__(self, **options):
        return self.array


def test_a_producer_from_before_dlpack_1_is_a_value_and_an_out(move):
    out = Legacy(np.zeros(3))
    assert move(Legacy(np.arange(6.0)[::-2]), out=out).array.tolist() == [5, 3, 1]


def test_a_producer_that_copies_is_a_value_but_no_out(pair, move):
    assert np.asarray(move(Copying(np.ones(2)))).all()
    with pytest.raises(tl.InvalidArgument):
        pair[1].recv("a", "x", out=Copying(np.zeros(2)))


def test_a_producer_that_gives_no_usable_capsule_is_refused(pair):
    used = np.ones(2).__dlpack__()
    torch.from_dlpack(used)
    for returned in used, None:
        with pytest.raises(tl.InvalidArgument):
            pair[0].send("b", "x", Broken(returned))


def test_an_export_that_nobody_takes_is_freed(pair):
    memory = np.ones(2)
    alive, tensor = weakref.ref(memory), pair[0].register(memory)
    capsules = [tensor.__dlpack__(), tensor.__dlpack__(max_version=(1, 0))]
    del memory, tensor
    capsules.pop()
    assert alive() is not None
    capsules.pop()
    eventually(lambda: alive() is None)


@pytest.mark.parametrize("rows", [4, 4096])
def test_a_tied_model_is_filled_in_place_and_its_tied_weight_travels_once(pair, move, rows):
    def model():
        embed, head = torch.nn.Embedding(rows, 64), torch.nn.Linear(64, rows, bias=False)
        head.weight = embed.weight
        return torch.nn.ModuleDict({"embed": embed, "head": head})

    ours, theirs = model(), model()
    move(ours.state_dict(), out=theirs.state_dict())
    assert torch.equal(theirs.head.weight, ours.head.weight)
    assert sum(it.received_bytes for it in pair[1].stats()) == ours.head.weight.nbytes
    # As a checkpoint has them: apart, and equal.
    move({name: torch.ones(rows, 64) for name in ours.state_dict()}, out=theirs.state_dict())
    assert theirs.embed.weight.eq(1).all()
