"""Metrics in `prometheus_client`. They are the process's, so each test has a process of its own."""

import time

import numpy as np

from conftest import eventually

PRELUDE = """
    import gc, weakref
    import prometheus_client
    from prometheus_client.parser import text_string_to_metric_families

    import tensorlane.prometheus

    def scrape(registry=prometheus_client.REGISTRY):
        text = prometheus_client.generate_latest(registry).decode()
        samples = (it for family in text_string_to_metric_families(text) for it in family.samples)
        return [it for it in samples if it.name.startswith("tensorlane_")]

    def total(name, **labels):
        named = [it for it in scrape() if it.name == f"tensorlane_{name}"]
        return sum(it.value for it in named if labels.items() <= it.labels.items())

    def pair():
        a, b = tl.Worker("a", transports=["tcp"]), tl.Worker("b")
        a.add_peer("b", b.address)
        return a, b

    def move(a, b, size, name="x"):
        delivery = a.send(b.name, name, np.zeros(size, np.uint8))
        b.recv(a.name, name)
        delivery.wait()
"""


def run(python, text):
    python(PRELUDE + text).finish()


def test_a_scrape_has_the_counters_and_histograms_of_every_worker_at_once(python):
    run(
        python,
        """
    a, b = pair()
    move(a, b, 64, 'a "name"\\nof two lines')
    assert scrape() == []
    tensorlane.prometheus.register()
    slow = b.start_recv("a", "slow")
    time.sleep(0.05)
    a.send("b", "slow", np.zeros(1 << 20, np.uint8)).wait()
    slow.wait()
    waiting = b.start_recv("a", "never")

    edge = {"worker": "a", "peer": "b", "transport": "tcp"}
    assert (total("sent_total", **edge), total("sent_bytes_total", **edge)) == (2, 64 + (1 << 20))
    assert total("received_total", worker="b") == 2 and total("pending", worker="b") == 1
    sends = {"worker": "a", "transport": "tcp", "direction": "send"}
    bounds = "64.0", "524288.0", "1.048576e+06", "+Inf"
    assert [total("transfer_bytes_bucket", le=it, **sends) for it in bounds] == [1, 1, 2, 2]
    assert total("transfer_bytes_sum", **sends) == 64 + (1 << 20)
    assert total("transfer_seconds_count", direction="receive") == 2
    assert total("transfer_seconds_bucket", direction="receive", le="0.032768") <= 1
    assert 0.05 <= total("transfer_seconds_sum", direction="receive") < 60
    counters = "sent sent_bytes received received_bytes staging_copies staged_bytes errors".split()
    histograms = [f"{of}_{it}" for of in ("seconds", "bytes") for it in ("bucket", "count", "sum")]
    names = [f"{it}_total" for it in counters] + [f"transfer_{it}" for it in histograms]
    assert {it.name for it in scrape()} == {f"tensorlane_{it}" for it in [*names, "pending"]}
    """,
    )


def test_it_registers_once_with_any_registry_and_can_be_taken_out(python):
    run(
        python,
        """
    registry = prometheus_client.CollectorRegistry()
    tensorlane.prometheus.register(registry)
    collector = tensorlane.prometheus.register(registry)
    move(*pair(), 1)
    assert [it.value for it in scrape(registry) if it.name == "tensorlane_sent_total"] == [1, 0]
    assert scrape() == []
    registry.unregister(collector)
    assert scrape(registry) == []
    """,
    )


def test_a_dropped_worker_goes_though_it_was_scraped_and_its_totals_stay(python):
    run(
        python,
        """
    tensorlane.prometheus.register()
    descriptors = len(os.listdir("/proc/self/fd"))
    for round in 1, 2:
        a, b = pair()
        move(a, b, 10)
        waiting, gone = a.start_recv("b", "never"), weakref.ref(a)
        assert (total("sent_bytes_total"), total("pending")) == (10 * round, 1)
        del a, b, waiting
        gc.collect()
        assert gone() is None
        while len(os.listdir("/proc/self/fd")) > descriptors + 2:
            time.sleep(0.01)
        assert (total("sent_bytes_total"), total("pending")) == (10 * round, 0)
    """,
    )


def test_labels_stay_bounded_and_no_counter_goes_back_as_peers_and_workers_come_and_go(python):
    run(
        python,
        """
    tensorlane.prometheus.register()
    seen = {}

    def check():
        now = {(it.name, *it.labels.values()): it.value for it in scrape()}
        assert all(now[key] >= seen[key] for key in seen if key[0] != "tensorlane_pending")
        seen.update(now)

    server = tl.Worker("server")
    for number in range(2000):
        server.start_recv(f"absent-{number}", "x").cancel()
        server.remove_peer(f"absent-{number}")
        if number % 500 == 0:
            check()
    for number in range(40):
        with tl.Worker(f"client-{number}") as client:
            client.add_peer("server", server.address)
            move(client, server, 3)
        server.remove_peer(client.name)
    check()
    assert (total("errors_total"), total("sent_total"), total("received_total")) == (2000, 40, 40)
    rows = [it.labels for it in scrape() if it.name == "tensorlane_sent_total"]
    assert len({it["worker"] for it in rows}) == 33
    assert len({it["peer"] for it in rows if it["worker"] == "server"}) == 101
    """,
    )


def test_a_forked_child_counts_only_its_own_workers(python):
    run(
        python,
        """
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    tensorlane.prometheus.register()
    a, b = pair()
    move(a, b, 100)
    assert total("sent_bytes_total") == 100
    if (child := os.fork()) == 0:
        move(*(workers := pair()), 7)
        os._exit(int(total("sent_bytes_total")))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert total("sent_bytes_total") == 100
    """,
    )


def test_only_this_module_needs_prometheus_client(python):
    program = python(
        """
        assert "prometheus_client" not in sys.modules
        sys.modules["prometheus_client"] = None
        with tl.Worker("w") as w:
            w.send("w", "x", None), w.recv("w", "x")
        print("moved")
        import tensorlane.prometheus
        """
    )
    assert program.finish(1, quiet=False) == "moved\n"
    assert "pip install 'tensorlane[prometheus]'" in program.log


def test_a_pending_key_has_its_age(pair):
    a, b = pair
    began, _receive, posted = time.monotonic(), b.start_recv("a", "x"), time.monotonic()
    a.send("b", "y", np.ones(1))
    eventually(lambda: len(b.pending()) == 2)
    before, (receive, value), after = time.monotonic(), b.pending(), time.monotonic()
    assert before - posted <= receive.age <= after - began
    assert 0 < value.age < receive.age
