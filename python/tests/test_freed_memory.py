"""Memory that its framework frees or replaces while it is on loan, and what autograd is told."""

import ctypes
import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tensorlane as tl
from conftest import LARGE, PATIENCE, eventually

# Elements. The allocator mostly gives so many back to the kernel, so that a late access crashes.
HUGE = 9 << 20


def sevens(size=LARGE):
    return torch.full([size], 7.0)


def reuse_freed_memory(size=LARGE):
    return [torch.full([size], -1.0) for _ in range(4)]


def is_mapped(address):
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    return ctypes.CDLL(None).mincore(page, 1, ctypes.create_string_buffer(1)) == 0


def allocated():
    """The bytes that `malloc` has handed out, from its heap and as mappings."""

    class Totals(ctypes.Structure):
        _fields_ = [("fields", ctypes.c_size_t * 10)]

    totals = ctypes.CFUNCTYPE(Totals)(("mallinfo2", ctypes.CDLL(None)))().fields
    return totals[4] + totals[7]


def resize_in_cpp(tensor):
    torch.ops.inductor.resize_storage_bytes_(tensor, 0)


def write_after_lazy_clone(tensor):
    clone = torch._lazy_clone(tensor)
    tensor.zero_()
    del clone


def swap_storages(tensor):
    tensor.untyped_storage()._swap_data_ptr_(torch.zeros_like(tensor).untyped_storage())


def into_larger(tensor):
    torch.zeros(2 * len(tensor), out=tensor.resize_(0))


FREES = {
    "data =": lambda it: setattr(it, "data", it.half()),
    "set_": lambda it: it.set_(),
    "swap_tensors": lambda it: torch.utils.swap_tensors(it, torch.zeros(3)),
    "storage to zero": lambda it: it.untyped_storage().resize_(0),
    "storage to zero and back": lambda it: it.untyped_storage().resize_(0).resize_(it.nbytes),
    "unbound resize": lambda it: torch.UntypedStorage.resize_(it.untyped_storage(), 8),
    "growth": lambda it: it.resize_(2 * len(it)),
    "an out= operation": into_larger,
    "a resize in C++": resize_in_cpp,
    "share_memory_": lambda it: it.share_memory_(),
    "copy on write": write_after_lazy_clone,
    "swapped storages": swap_storages,
}
each_free = pytest.mark.parametrize("free", FREES.values(), ids=FREES)

VIEWS = {
    "itself": lambda worker, it: it,
    "a member": lambda worker, it: {"w": [it]},
    "pages": lambda worker, it: tl.pages(it, range(0, len(it), 4096)),
    "registered": lambda worker, it: worker.register(it)[:],
}
each_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


def array_of(value):
    return np.asarray(value["w"][0] if isinstance(value, dict) else value)


@each_free
def test_a_source_keeps_its_bytes(pair, free):
    a, b = pair
    for name, view in VIEWS.items():
        source = sevens()
        a.send("b", name, view(a, source))
        a.publish(name, view(a, source))
        free(source)
        _others = reuse_freed_memory()
        assert (array_of(b.recv("a", name)) == 7).all()
        assert (array_of(b.fetch("a", name)) == 7).all()


@each_free
def test_a_receive_whose_out_has_moved_fails_and_consumes_nothing(pair, free):
    a, b = pair
    for view in VIEWS.values():
        out = torch.zeros(LARGE)
        receive = b.start_recv("a", "x", out=view(b, out))
        free(out)
        others = reuse_freed_memory()
        a.send("b", "x", view(a, sevens()))
        with pytest.raises(tl.FailedPrecondition, match="freed or replaced"):
            receive.wait(PATIENCE)
        assert all((it == -1).all() for it in others)
        assert (array_of(b.recv("a", "x", timeout=PATIENCE)) == 7).all()


def test_a_blocking_receive_fails_if_another_thread_moves_its_out(pair):
    a, b = pair
    out = torch.zeros(LARGE)
    with ThreadPoolExecutor() as threads:
        receive = threads.submit(b.recv, "a", "x", out=out, timeout=PATIENCE)
        eventually(b.pending)
        out.untyped_storage().resize_(0)
        a.send("b", "x", sevens())
        assert isinstance(receive.exception(), tl.FailedPrecondition)
    assert (np.asarray(b.recv("a", "x", timeout=PATIENCE)) == 7).all()


def test_memory_may_be_freed_in_the_middle_of_a_transfer(any_pair):
    a, b = any_pair
    source, out = sevens(HUGE), torch.zeros(HUGE)
    a.send("b", "x", source)
    receive = b.start_recv("a", "x", out=out)
    for tensor in source, out:
        tensor.untyped_storage().resize_(0)
    eventually(receive.done)
    with pytest.raises(tl.FailedPrecondition):
        receive.wait()
    assert (np.asarray(b.recv("a", "x", timeout=PATIENCE)) == 7).all()


@each_view
def test_a_view_of_a_storage_that_has_shrunk_is_refused(pair, view):
    for size in 0, 8:
        flat = sevens()
        tail = flat[LARGE // 2 :]
        flat.untyped_storage().resize_(size)
        with pytest.raises(tl.InvalidArgument, match="freed or shrunk"):
            pair[0].send("b", "x", view(pair[0], tail))


def test_a_registered_pool_that_has_moved_is_refused_and_its_address_is_not_reused(pair, move):
    a, _ = pair
    pool = sevens()
    registered, address = a.register(pool), pool.data_ptr()
    pool.untyped_storage().resize_(0)
    assert address not in [it.data_ptr() for it in reuse_freed_memory()]
    assert (np.asarray(registered) == 7).all()
    with pytest.raises(tl.FailedPrecondition, match="freed or replaced"):
        a.send("b", "x", registered[:4])
    pool.untyped_storage().resize_(pool.nbytes)
    assert (np.asarray(move(pool.fill_(3))) == 3).all()


@pytest.mark.parametrize("shared", [False, True])
def test_memory_that_was_freed_on_loan_goes_with_the_last_loan(pair, shared):
    tensor = sevens(HUGE).share_memory_() if shared else sevens(HUGE)
    first, second = pair[0].register(tensor), pair[0].register(tensor[1:])
    address, before = np.asarray(second).ctypes.data, allocated()
    assert tensor.is_shared() == shared
    tensor.untyped_storage().resize_(0)
    del first
    assert (np.asarray(second) == 7).all()
    del second
    eventually(lambda: not is_mapped(address) if shared else allocated() < before - 3 * HUGE)


def test_a_storage_is_as_it_was_once_its_loan_has_ended(move):
    tensor = sevens(HUGE)
    storage = tensor.untyped_storage()
    pointer = (ctypes.c_size_t * 8).from_address(storage._cdata)
    before = pointer[2:]
    move(tensor[:4])
    eventually(lambda: pointer[2:] == before)
    held = allocated()
    storage.resize_(0)
    assert allocated() < held - 3 * HUGE


def test_a_shared_tensor_is_written_where_other_processes_see_it(move):
    out = torch.zeros(100).share_memory_()
    move([sevens(10), sevens(5)], out=[out[3:13], out[95:]])
    assert out.nonzero().flatten().tolist() == [*range(3, 13), *range(95, 100)]
    with pytest.raises(tl.InvalidArgument, match="overlaps"):
        move([sevens(10), sevens(5)], out=[out[3:13], out[10:15]])


def test_a_receive_into_a_lazy_clone_leaves_the_other_alone(move):
    original = torch.zeros(4)
    assert (move(sevens(4), out=torch._lazy_clone(original)) == 7).all()
    assert not original.any()


@pytest.mark.parametrize("swap", [False, True])
def test_a_published_module_may_change_its_dtype(pair, swap, monkeypatch):
    a, b = pair
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", swap)
    net = torch.nn.Linear(2000, 20)
    weight = net.weight.detach().clone()
    a.publish("w", dict(net.named_parameters()))
    net.half()
    _others = reuse_freed_memory(weight.numel())
    assert torch.equal(torch.from_dlpack(b.fetch("a", "w")["weight"]), weight)
    assert net(torch.ones(2000).half()).dtype == torch.half


@pytest.mark.long
def test_fsdp_reshards_what_is_published_and_carries_on(python, only_loopback):
    text = """
        import torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        net = torch.nn.Linear(500, 500)
        weight = net.weight.detach().clone()
        fully_shard(net, mesh=dist.init_device_mesh("cpu", (1,)))
        with tl.Worker("a") as a:
            net.unshard()
            whole = net.weight
            a.publish("w", whole)
            net.reshard()
            net(torch.ones(500)).sum().backward()
            others = [torch.zeros(500, 500) for _ in range(4)]
            print(whole.untyped_storage().nbytes())
            print(torch.equal(torch.from_dlpack(a.fetch("a", "w")), weight))
        dist.destroy_process_group()
    """
    assert python(text).finish(quiet=False) == "0\nTrue\n"


def test_loans_outlast_a_fork_and_the_exit(python):
    text = """
        import torch
        w, tensor, array = tl.Worker("a"), torch.ones(1 << 20), np.ones(1 << 20)
        w.publish("w", [tensor, array])
        sys.kept = w.start_recv("a", "x", out=torch.ones(4)), w.register(tensor)
        if os.fork() == 0:
            tensor.untyped_storage().resize_(0)
            array.resize(0, refcheck=False)
            print(np.asarray(sys.kept[1]).all())
            sys.exit()
        print(os.wait()[1])
    """
    program = python(text, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert program.finish() == "True\n0\n"


def test_numpys_view_of_a_tensor_keeps_its_bytes(pair):
    a, b = pair
    tensor = sevens(HUGE)
    a.send("b", "x", tensor.numpy()[1:])
    tensor.share_memory_()
    assert (np.asarray(b.recv("a", "x")) == 7).all()


NUMPY_FREES = {
    "shrunk": lambda it: it.resize(1, refcheck=False),
    "grown": lambda it: it.resize(2 * len(it), refcheck=False),
    "restored": lambda it: it.__setstate__(np.zeros(3).__reduce__()[2]),
}
NUMPY_VIEWS = {
    "itself": lambda it: it,
    "a slice": lambda it: it[1:],
    "a memoryview": memoryview,
    "a trick": lambda it: np.lib.stride_tricks.as_strided(it, (len(it) - 1,)),
}


@pytest.mark.parametrize("free", NUMPY_FREES.values(), ids=NUMPY_FREES)
@pytest.mark.parametrize("view", NUMPY_VIEWS.values(), ids=NUMPY_VIEWS)
def test_numpy_may_resize_a_source_and_an_out(pair, view, free):
    a, b = pair
    source, out = np.full(LARGE, 7.0), np.zeros(LARGE)
    a.send("b", "x", view(source))
    free(source)
    others = [np.full(LARGE, -1.0) for _ in range(4)]
    receive = b.start_recv("a", "x", out=view(out))
    free(out)
    with pytest.raises(tl.FailedPrecondition, match="freed or replaced"):
        receive.wait(PATIENCE)
    assert (np.asarray(b.recv("a", "x", timeout=PATIENCE)) == 7).all()
    assert all((it == -1).all() for it in others)


def test_a_resized_array_keeps_its_contents_and_leaves_nothing_behind(pair):
    array = np.full(HUGE, 7, np.float32)
    before, registered = allocated(), pair[0].register(array)
    array.resize(3, refcheck=False)
    assert array.tolist() == [7, 7, 7]
    assert allocated() > before - HUGE
    alive = weakref.ref(array)
    del registered, array
    eventually(lambda: alive() is None and allocated() < before - 3 * HUGE)


def test_a_view_of_an_array_that_was_resized_is_refused(pair):
    array = np.ones(LARGE)
    tail = array[10:]
    array.resize(1, refcheck=False)
    with pytest.raises(tl.InvalidArgument, match="freed"):
        pair[0].send("b", "x", tail)


def test_the_file_under_a_memmap_stays_mapped_while_it_is_on_loan(pair, tmp_path):
    a, _ = pair
    mapped = np.memmap(tmp_path / "file", np.uint8, "w+", shape=LARGE)
    publication = a.publish("w", mapped[1:])
    with pytest.raises(BufferError):
        mapped._mmap.close()
    publication.withdraw()
    mapped._mmap.close()
    try:
        a.publish("closed", mapped)
    except tl.InvalidArgument as error:
        message = str(error)
    del mapped  # Showing it in a failure's report would crash.
    assert "closed" in message


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "free", [lambda it: it.delete(), jax.jit(jnp.negative, donate_argnums=0)], ids=["gone", "given"]
)
def test_jax_may_delete_or_donate_a_source(pair, free, dtype):
    a, b = pair
    source = jnp.full(LARGE, 7, dtype)
    a.send("b", "x", source)
    _others = jax.block_until_ready([free(source), *(jnp.zeros(LARGE, dtype) for _ in range(4))])
    assert (np.asarray(b.recv("a", "x")) == 7).all()


def test_a_jax_array_that_was_deleted_is_refused(pair):
    source = jnp.ones(4)
    source.delete()
    with pytest.raises(tl.InvalidArgument, match="deleted"):
        pair[0].send("b", "x", source)


def loss_of(weight):
    return (weight * torch.ones(len(weight), requires_grad=True)).sum()


def is_stale(loss):
    try:
        loss.backward()
    except RuntimeError as error:
        return "modified by an inplace operation" in str(error)
    return False


OUTS = {**VIEWS, "a view": lambda worker, it: it.detach()[1:]}


@pytest.mark.parametrize("view", OUTS.values(), ids=OUTS)
def test_autograd_knows_that_a_receive_has_changed_its_out(pair, move, view):
    a, b = pair
    weight = torch.nn.Parameter(torch.ones(4))
    value, out = view(a, sevens(4)), view(b, weight)
    loss = loss_of(weight)
    move(value, out=out)
    assert is_stale(loss)

    before = loss_of(weight)
    receive = b.start_recv("a", "x", out=out)
    assert is_stale(before)
    during = loss_of(weight)
    a.send("b", "x", value)
    eventually(receive.done)
    after = loss_of(weight)
    receive.wait()
    del receive
    assert (is_stale(during), is_stale(after)) == (True, False)


def test_autograd_knows_of_a_receive_that_failed_or_was_dropped(pair):
    _, b = pair
    weight = torch.nn.Parameter(torch.ones(4))
    loss = loss_of(weight)
    with pytest.raises(tl.DeadlineExceeded):
        b.recv("a", "x", out=weight, timeout=0.01)
    assert is_stale(loss)
    receive = b.start_recv("a", "x", out=weight)
    loss = loss_of(weight)
    del receive
    assert is_stale(loss)


def test_a_receive_that_an_exception_drops_lets_the_exception_pass(pair):
    weight = torch.ones(4)
    with pytest.raises(KeyError):
        print(pair[1].start_recv("a", "x", out=weight), {}["missing"])
    assert weight._version == 2


def test_what_writes_nothing_leaves_a_graph_usable(move):
    weight = torch.nn.Parameter(torch.ones(4))
    loss = loss_of(weight)
    move(weight)
    move(None, out=weight)
    with pytest.raises(tl.InvalidArgument):
        move(sevens(5), out=weight)
    loss.backward()


def test_an_inference_tensor_is_an_out(move):
    with torch.inference_mode():
        out = torch.zeros(4)
    assert (move(sevens(4), out=out) == 7).all()
