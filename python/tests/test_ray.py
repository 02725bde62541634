"""The Ray Direct Transport, between real actors."""

import os
import signal
import sys
import tempfile

import pytest
import ray
import torch
from ray.experimental.rdt import rdt_store

import tensorlane as tl
import tensorlane.ray
from conftest import LARGE, PATIENCE, eventually, stop

tensorlane.ray.register()


@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Actor:
    @ray.method(tensor_transport="tensorlane")
    def make(self, size):
        matrix = torch.arange(2 * size).to(torch.bfloat16).view(2, -1)
        return {"weights": torch.arange(size, dtype=torch.float32), "view": matrix.T, "epoch": 3}

    @ray.method(tensor_transport="tensorlane")
    def nothing(self):
        return "no tensors"

    @ray.method(tensor_transport="tensorlane")
    def result_of(self, function):
        return function()

    def apply(self, function, value):
        return function(value)

    def check(self, made):
        size = len(made["weights"])
        matrix = torch.arange(2 * size).to(torch.bfloat16).view(2, -1)
        return (
            torch.equal(made["weights"], torch.arange(size, dtype=torch.float32))
            and torch.equal(made["view"], matrix.T)
            and made["epoch"] == 3
        )

    def echo(self, value):
        return value

    def counted(self):
        rows = tensorlane.ray.worker().stats()
        return sum(it.sent_bytes for it in rows), sum(it.received_bytes for it in rows)

    def pending(self):
        return [it.kind for it in tensorlane.ray.worker().pending()]

    def pid(self):
        return os.getpid()


@pytest.fixture(scope="module")
def cluster(only_loopback):
    # Short, because the paths of Ray's sockets must be.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as logs:
        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
        options = {"include_dashboard": False, "object_store_memory": 100 << 20}
        ray.init("local", num_cpus=1, _node_ip_address="127.0.0.1", _temp_dir=logs, **options)
        yield
        ray.shutdown()


@pytest.fixture(scope="module")
def reader(cluster):
    return Actor.remote()


@pytest.fixture(scope="module")
def source(cluster):
    return Actor.remote()


def get(reference):
    return ray.get(reference, timeout=2 * PATIENCE)


def test_an_actors_tensors_reach_another_and_the_counters_show_the_bytes(source, reader):
    """The first in the module, so that nothing else has been counted."""
    assert get(reader.check.remote(source.make.remote(LARGE)))
    assert get(reader.counted.remote()) == (0, 8 * LARGE)
    eventually(lambda: get(source.counted.remote()) == (8 * LARGE, 0))


def test_an_object_is_read_many_times_and_withdrawn_once_it_is_out_of_scope(source, reader):
    eventually(lambda: get(source.pending.remote()) == [])
    reference = source.make.remote(100)
    assert get([reader.check.remote(reference) for _ in range(2)]) == [True, True]
    assert get(reference)["weights"].tolist() == list(range(100))
    assert "published" in get(source.pending.remote())
    del reference
    eventually(lambda: get(source.pending.remote()) == [])


def test_the_driver_receives_into_its_own_buffers(source):
    reference = source.make.remote(4)
    targets = [torch.zeros(4), torch.zeros(4, 2, dtype=torch.bfloat16)]
    ray.experimental.set_target_for_ref(reference, targets)
    assert get(reference)["weights"].data_ptr() == targets[0].data_ptr()
    assert targets[0].tolist() == [0, 1, 2, 3]


def test_the_driver_is_a_source_too(reader):
    reference = ray.put(torch.arange(3), _tensor_transport="tensorlane")
    assert get(reader.echo.remote(reference)).tolist() == [0, 1, 2]
    eventually(lambda: any(it.sent_bytes == 24 for it in tensorlane.ray.worker().stats()))


def test_a_result_without_tensors_arrives(source, reader):
    assert get(reader.echo.remote(source.nothing.remote())) == "no tensors"


def test_an_abort_ends_a_stalled_transfer_and_spares_both_actors(source, reader):
    reference, pid = source.make.remote(LARGE), get(source.pid.remote())
    assert get(reader.check.remote(source.make.remote(1)))
    manager = ray._private.worker.global_worker.rdt_manager
    transfers, watch = [], manager._unmonitored_transfers.put
    stop(pid)
    try:
        with pytest.MonkeyPatch.context() as patch:
            # Ray aborts a transfer once its deadline has passed, so give it one that has.
            expired = lambda it: transfers.append(it) or watch(it._replace(timeout=0))  # noqa: E731
            patch.setattr(manager._unmonitored_transfers, "put", expired)
            result = reader.check.remote(reference)
            eventually(lambda: transfers)
        with pytest.raises(ray.exceptions.RayError, match=r"Cancelled|aborted"):
            get(result)
        assert get(reader.pending.remote()) == []
    finally:
        os.kill(pid, signal.SIGCONT)
    assert get(reader.check.remote(reference))


def test_an_abort_that_overtakes_its_transfer_ends_only_that_one(source):
    reference = source.make.remote(2)
    get(reference)
    manager = ray._private.worker.global_worker.rdt_manager
    metadata = manager.get_rdt_metadata(reference.hex()).tensor_transport_meta
    transport = rdt_store.get_tensor_transport_manager("TENSORLANE")
    aborted, other = (transport.get_communicator_metadata(None, None) for _ in range(2))
    transport.abort_transport(reference.hex(), aborted)
    with pytest.raises(tl.Cancelled):
        transport.recv_multiple_tensors(reference.hex(), metadata, aborted)
    assert transport.recv_multiple_tensors(reference.hex(), metadata, other)[0].tolist() == [0, 1]


def test_a_freed_object_fails_its_reader_at_once_however_long_ago_that_was(cluster):
    transport = rdt_store.get_tensor_transport_manager("TENSORLANE")
    metadata = transport.extract_tensor_transport_metadata("freed", [torch.ones(2)])
    transport.garbage_collect("freed", metadata, [])
    # More than a worker remembers of what it has withdrawn.
    for number in range(70_000):
        transport.worker().publish("other", None, number).withdraw()
    fetch = transport.fetch_multiple_tensors("freed", metadata, None)
    with pytest.raises(tl.NotFound, match="Ray has freed the object"):
        transport.wait_fetch_complete(fetch, PATIENCE)
    assert transport.refetch("freed", lambda: False) is None


@pytest.mark.long
def test_a_dead_source_fails_the_reader_and_does_not_kill_it(reader):
    victim = Actor.remote()
    reference = victim.make.remote(LARGE)
    assert get(reader.check.remote(victim.make.remote(1)))
    pid = get(victim.pid.remote())
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(ray.exceptions.RayError, match="Unavailable"):
        get(reader.check.remote(reference))
    assert get(reader.echo.remote("alive")) == "alive"


def restart(actor):
    pid = get(actor.pid.remote())
    ray.kill(actor, no_restart=False)
    eventually(lambda: get(actor.pid.remote()) != pid)


@pytest.mark.long
def test_an_actor_that_is_restarted_is_a_source_and_a_reader_again(source, reader):
    phoenix = Actor.options(max_restarts=-1, max_task_retries=-1).remote()
    kept, lost = source.make.remote(LARGE), phoenix.make.remote(LARGE)
    assert get([phoenix.check.remote(kept), reader.check.remote(lost)]) == [True, True]
    restart(phoenix)
    assert get(phoenix.check.remote(kept))
    assert get(reader.check.remote(phoenix.make.remote(LARGE)))
    with pytest.raises(ray.exceptions.RayError, match="Unavailable"):
        get(reader.check.remote(lost))

    # This time with a result and a transfer in flight, which Ray retries.
    pid = get(phoenix.pid.remote())
    stop(pid)
    results = [reader.check.remote(phoenix.make.remote(LARGE)), phoenix.check.remote(kept)]
    os.kill(pid, signal.SIGKILL)
    assert get(results) == [True, True]
    ray.kill(phoenix)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.long
def test_a_task_that_ray_retries_gets_its_argument_again(source, tmp_path, asynchronous):
    class Flaky:
        def check(self, made):
            attempt = len(list(tmp_path.iterdir()))
            (tmp_path / str(attempt)).touch()
            if attempt == 0:
                os._exit(1)
            if attempt == 1:
                raise RuntimeError("once more")
            return attempt, made["weights"].tolist()

    class Asynchronous(Flaky):
        async def check(self, made):
            return Flaky.check(self, made)

    options = {"max_restarts": 1, "max_task_retries": 2, "enable_tensor_transport": True}
    flaky = ray.remote(num_cpus=0, **options)(Asynchronous if asynchronous else Flaky).remote()
    result = flaky.check.options(retry_exceptions=True).remote(source.make.remote(3))
    assert ray.get(result, timeout=50) == (2, [0, 1, 2])


@pytest.mark.long
def test_processes_that_ray_never_tells_of_the_transport_can_use_it(source, reader):
    @ray.remote(num_cpus=0, max_calls=1)
    def borrow(references):
        return ray.get(references[0]).tolist()

    @ray.remote(num_cpus=0)
    class Child:
        @ray.method(tensor_transport="tensorlane")
        def make(self):
            return torch.arange(2)

    @ray.remote(num_cpus=0)
    class Controller:
        def drive(self, source, reader):
            return ray.get(reader.check.remote(source.make.remote(3)))

        def create(self, actor_class):
            child = actor_class[0].remote()
            return ray.get(child.make.remote()).tolist()

    assert get(borrow.remote([ray.put(torch.arange(3), _tensor_transport="tensorlane")])) == [
        0,
        1,
        2,
    ]
    controller = Controller.remote()
    assert get(controller.drive.remote(source, reader))
    assert get(controller.create.remote([Child])) == [0, 1]


@pytest.mark.long
def test_a_source_may_be_paused_for_longer_than_the_usual_limits(source, reader):
    assert get(reader.check.remote(source.make.remote(1)))
    reference, pid = source.make.remote(LARGE), get(source.pid.remote())
    stop(pid)
    try:
        result = reader.check.remote(reference)
        assert not ray.wait([result], timeout=12)[0]
    finally:
        os.kill(pid, signal.SIGCONT)
    assert get(result)


def tied_weights():
    weight = torch.nn.Parameter(torch.arange(1000.0))
    model = torch.nn.ParameterDict({"embed": weight, "head": weight})
    return {**model.state_dict(), "same": [weight.data] * 2, "part": weight.data[:10]}


def test_tied_tensors_travel_once_and_stay_tied(source, reader):
    def look(state):
        tied = [state["embed"], state["head"], *state["same"]]
        return len({it.data_ptr() for it in tied}), tied[1].sum().item(), state["part"].tolist()

    before = get(reader.counted.remote())[1]
    seen = get(reader.apply.remote(look, source.result_of.remote(tied_weights)))
    assert seen == (1, 499500, list(range(10)))
    assert get(reader.counted.remote())[1] - before == 4040


@pytest.mark.parametrize("tied", [True, False])
def test_tied_tensors_fill_targets_that_are_tied_or_not(source, tied):
    reference, embed = source.result_of.remote(tied_weights), torch.zeros(1000)
    others = [embed.detach() if tied else embed.clone() for _ in range(2)]
    targets = [embed, *others, torch.zeros(10)]
    ray.experimental.set_target_for_ref(reference, targets)
    assert get(reference)["head"] is targets[1]
    assert all(torch.equal(it, torch.arange(len(it))) for it in targets)


def test_tensors_arrive_as_they_do_through_the_object_store(source):
    def unusual():
        numbers, marked = torch.tensor([1 + 2j, 3 - 4j]), torch.ones(2)
        marked.unit = "m"
        return [
            numbers.conj(),
            numbers.conj().imag,
            torch.ones(2, requires_grad=True),
            torch.nn.Parameter(torch.ones(2)),
            torch.eye(2).to_sparse(),
            torch.quantize_per_tensor(torch.ones(2), 0.5, 1, torch.qint8),
            torch.ones(2, device="meta"),
            torch.ones(1).expand(3),
            torch.ones(0),
            torch.tensor(True),
            marked,
        ]

    arrived = get(source.result_of.remote(unusual))
    assert list(map(repr, arrived)) == list(map(repr, unusual()))
    assert arrived[-1].unit == "m"


def test_a_worker_without_the_clusters_secret_is_refused(cluster):
    worker = tensorlane.ray.worker()
    with tl.Worker("stranger") as stranger:
        stranger.add_peer(worker.name, worker.address)
        with pytest.raises(tl.Unauthenticated):
            stranger.route(worker.name)


@pytest.mark.long
def test_numpy_arrays_and_settings_reach_the_actors(only_loopback, python):
    text = """
        import tempfile, ray, tensorlane.ray
        tensorlane.ray.register(np.ndarray, transports=["quic"], listen="127.0.0.2:0")

        @ray.remote(num_cpus=0)
        class Source:
            @ray.method(tensor_transport="tensorlane")
            def make(self):
                return np.arange(3)

            @ray.method(tensor_transport="tensorlane")
            def unusual(self):
                tied, kinds = np.arange(2), ["O", "U1", ">i4", "M8[D]", "i4,f4", "g"]
                return [tied, tied[:], *(np.ones(2, it) for it in kinds)]

            def address(self):
                return tensorlane.ray.worker().address

        with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as logs:
            ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20,
                     _node_ip_address="127.0.0.1", _temp_dir=logs, log_to_driver=False)
            source = Source.remote()
            print(repr(ray.get(source.make.remote())))
            print(ray.get(source.address.remote()).split(":")[0])
            print([(it.transport, it.received_bytes) for it in tensorlane.ray.worker().stats()])
            first, second, *rest = ray.get(source.unusual.remote())
            assert np.shares_memory(first, second) and second.tolist() == [0, 1]
            expected = [np.ones(2, it) for it in ["O", "U1", ">i4", "M8[D]", "i4,f4", "g"]]
            assert repr(rest) == repr(expected), rest
            ray.shutdown()
    """
    lines = python(text).finish(quiet=False).splitlines()
    assert lines == ["array([0, 1, 2])", "127.0.0.2", "[('quic', 24)]"]
