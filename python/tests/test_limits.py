"""A limit is met before the input is converted."""

import numpy as np
import pytest

import tensorlane as tl

HUGE = {
    'w.send("a", "x", [one] * 2**22)': "max_members",
    'w.publish("x", [[one] * 1024] * 1024)': "max_members",
    'w.recv("a", "x", out=doubled(lambda it: [it, it]))': "max_members",
    'w.send("a", "x", Endless())': "max_members",
    'w.send("a", "x", [{"n" * 4096: None}] * 500_000)': "max_unclaimed_bytes",
    'w.send("a", "x", [tl.Bundle([], {"k": "v" * 2**20})] * 2**19)': "max_unclaimed_bytes",
    'w.fetch("a", "x", select=doubled(lambda it: {0: it, 1: it}, None))': "max_members",
    'w.fetch("a", "x", select=range(2**40))': "max_pages",
    'w.fetch("a", "x", select=dict.fromkeys(range(2**12), np.zeros(2**20, int)))': "max_pages",
    'w.fetch("a", "x", select=(0,) * 2**24)': "max_rank",
    "tl.pages(one, range(2**70))": "max_pages",
    "tl.pages(one, itertools.repeat(0))": "max_pages",
    "tl.pages(one, np.broadcast_to(0, 2**40))": "max_pages",
    'tl.empty(1, "int8")[range(2**40)]': "max_pages",
    'tl.empty(range(2**40), "int8")': "max_rank",
    'tl.Tensor.from_strings([b"s" * 2**20] * 2**20)': "max_receive_bytes",
    "tl.Tensor.from_strings(range(2**40))": "max_receive_bytes",
    "w.register(np.broadcast_to(0, 2**40)).tobytes()": "memory",
}


@pytest.mark.long
def test_a_huge_input_is_refused_with_little_memory_to_spare(python):
    text = f"""
        import collections, itertools, resource
        w, one = tl.Worker("a"), np.ones(1)

        def doubled(double, leaf=one):
            for _ in range(30):
                leaf = double(leaf)
            return leaf

        class Endless(collections.UserDict):
            def items(self):
                return zip(map(str, itertools.count()), itertools.repeat(one))

        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (384 << 20),) * 2)
        for call in {list(HUGE)}:
            try:
                eval(call)
            except tl.ResourceExhausted as error:
                print(error)
    """
    errors = python(text).finish().splitlines()
    for (call, setting), error in zip(HUGE.items(), errors, strict=True):
        assert setting in error, call


class Untouched:
    def __dlpack__(self, **options):
        pytest.fail("it was converted")


FIRST = Untouched()
OVER = {
    "max_members": [FIRST, [None] * 3],
    "max_depth": [FIRST, [[None]]],
    "max_name_bytes": {"a": FIRST, "ééé": None},
    "metadata": [FIRST, tl.Bundle([], dict.fromkeys("abcde", ""))],
}


@pytest.mark.parametrize(("limit", "value"), OVER.items(), ids=OVER)
def test_a_workers_own_limits_come_before_any_tensor(limit, value):
    with tl.Worker("a", max_members=4, max_depth=2, max_name_bytes=4) as a:
        with pytest.raises(tl.ResourceExhausted, match=limit):
            a.send("a", "x", value)
        with pytest.raises(tl.ResourceExhausted, match=limit):
            a.recv("a", "x", out=value)
        a.send("a", "just", tl.Bundle({"éé": [np.ones(1)] * 3}, dict.fromkeys("abcd", "")))
        assert len(a.recv("a", "just")["éé"]) == 3


def test_a_raised_limit_holds_for_pages_too(python):
    text = """
        rows = np.zeros(2**24 + 1, np.int8)
        tl.Worker("a", max_pages=len(rows))
        print(len(tl.pages(rows, rows)))
    """
    assert python(text).finish() == f"{2**24 + 1}\n"
