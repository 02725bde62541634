"""Checks that the wheel uses verbs where there is a device. Run by scripts/test-python."""

import random

import tensorlane as tl

sent = random.randbytes(1 << 20)
with tl.Worker("a", transports=["rdma"]) as a, tl.Worker("b") as b:
    a.add_peer("b", b.address)
    out = b.register(bytearray(len(sent)))
    a.send("b", "x", sent)
    assert bytes(b.recv("a", "x", out=out, timeout=120)) == sent
    assert [(it.transport, it.received_bytes) for it in b.stats()] == [("rdma", len(sent))]
    print("over rdma:", b.route("a").detail)

    # No later send would find a registration of these, so they are copied.
    small = [bytearray(random.randbytes(65 << 10)) for _ in range(32)]
    for is_registered in (False, True):
        sources = [a.register(it) for it in small] if is_registered else small
        delivery = a.send("b", "small", sources)
        assert [bytes(it) for it in b.recv("a", "small", timeout=120)] == small
        delivery.wait()
        assert sum(it.staged_bytes for it in a.stats()) == 32 * (65 << 10)
