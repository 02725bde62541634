"""The ways in which programs run and end: threads, signals, forks and exits."""

import signal
import sys
import threading
import time

import numpy as np
import pytest

import tensorlane as tl
from conftest import LARGE, PATIENCE, eventually, kinds

CONNECT = """
w = tl.Worker("child", linger=600)
w.add_peer("parent", sys.argv[1])
"""


@pytest.fixture
def parent():
    with tl.Worker("parent", linger=0) as worker:
        yield worker


def arrives_late(parent, program):
    """Takes the child's value only once the child has reached its end."""
    assert program.line() == "sent"
    eventually(lambda: kinds(parent) == ["unclaimed"])
    # Too short a pause could hide a child that does not linger, but cannot fail one that does.
    time.sleep(0.3)
    received = parent.recv("child", "x", timeout=PATIENCE)
    return np.array_equal(np.asarray(received), np.arange(LARGE))


def test_importing_pulls_in_no_framework_and_starts_no_thread(start):
    text = """if True:
        import os, sys, tensorlane
        print(sorted({"numpy", "torch", "jax", "ray", "asyncio"} & set(sys.modules)))
        print(len(os.listdir("/proc/self/task")))"""
    assert start(sys.executable, "-c", text).finish() == "[]\n1\n"


def test_other_threads_run_while_one_waits(pair):
    a, b = pair

    def answer():
        eventually(lambda: kinds(b) == ["recv"])
        a.send("b", "x", None).wait()

    thread = threading.Thread(target=answer)
    thread.start()
    assert b.recv("a", "x", timeout=PATIENCE) is None
    thread.join()


def test_a_worker_serves_and_stays_alive_while_the_interpreter_is_held(python):
    program = python("""
        import ctypes
        w = tl.Worker("child", silence_limit=2)
        w.publish("w", np.arange(1 << 20))
        for _ in range(3):
            w.send("parent", "x", np.arange(1 << 20))
        # A PyDLL keeps the interpreter's lock through its calls.
        libc = ctypes.PyDLL(None)
        libc.dprintf(1, b"%s\\n", w.address.encode())
        libc.getchar()
    """)
    with tl.Worker("parent", silence_limit=2) as parent:
        parent.add_peer("child", program.line())
        # Each of these has the child's engine let go of an array.
        for _ in range(3):
            assert parent.recv("child", "x", timeout=PATIENCE).shape == (LARGE,)
        with pytest.raises(tl.DeadlineExceeded):
            parent.recv("child", "never", timeout=5)
        assert np.array_equal(np.asarray(parent.fetch("child", "w")), np.arange(LARGE))
    program.finish()


BLOCKING_CALLS = [
    'w.recv("parent", "x", out=out)',
    'w.recv_any("x")',
    'w.fetch("parent", "x")',
    'w.describe("parent", "x")',
    'w.send("parent", "y", None).wait()',
    'w.route("nobody")',
    'w.start_recv("parent", "z").wait(600)',
    'asyncio.run(receive("x"))',
]


def test_ctrl_c_ends_every_wait_and_consumes_nothing(parent, python):
    program = python(
        CONNECT.replace("linger", "linger=0, connect_limit")
        + f"""
import asyncio, logging
logging.disable()
out = np.zeros(1)
async def receive(name):
    await w.start_recv("parent", name)
for call in [lambda: {", lambda: ".join(BLOCKING_CALLS)}]:
    try:
        print("calling")
        call()
    except KeyboardInterrupt:
        pass
print("interrupted")
print(np.asarray(w.recv("parent", "x")), out)
""",
        parent.address,
    )
    for _ in BLOCKING_CALLS:
        assert program.line() == "calling"
        time.sleep(0.2)  # Most likely it is waiting now. If not, it is interrupted all the same.
        program.send_signal(signal.SIGINT)
    assert program.line() == "interrupted"
    parent.send("child", "x", np.ones(1))
    assert program.finish() == "[1.] [0.]\n"


def test_ctrl_c_that_comes_together_with_the_value_loses_nothing(python):
    text = """
        import signal
        a, b = tl.Worker("a"), tl.Worker("b")
        a.add_peer("b", b.address)
        a.route("b")

        def interrupt_and_send(number):
            while not b.pending():
                time.sleep(0.001)
            signal.raise_signal(signal.SIGINT)
            a.send("b", "x", np.array(number))

        for number in range(5):
            thread = threading.Thread(target=interrupt_and_send, args=[number])
            thread.start()
            try:
                b.recv("a", "x")
            except KeyboardInterrupt:
                print(np.asarray(b.recv("a", "x", timeout=30)), end="")
            thread.join()
    """
    assert python(text).finish() == "01234"


def test_a_signal_handler_that_returns_leaves_the_wait_alone(parent, python):
    text = """
import signal
signal.signal(signal.SIGALRM, lambda *_: w.send("parent", "handled", None))
signal.setitimer(signal.ITIMER_REAL, 0.1)
print(np.asarray(w.recv("parent", "x")))
"""
    program = python(CONNECT + text, parent.address)
    parent.recv("child", "handled", timeout=PATIENCE)
    parent.send("child", "x", np.ones(1))
    assert program.finish() == "[1.]\n"


SEND = 'w.send("parent", "x", np.arange(1 << 20)); print("sent")\n'
ENDINGS = {
    "the last line": (SEND, 0),
    "sys.exit": (SEND + "sys.exit(3)", 3),
    "an exception": (SEND + "sys.excepthook = lambda *_: None; raise KeyError", 1),
    "a dropped worker": (SEND + "del w", 0),
    "a thread": (
        f"def run():\n threading.main_thread().join(); {SEND}threading.Thread(None, run).start()",
        0,
    ),
    "a slow resolver": (
        "w.close(); ask = lambda _: time.sleep(0.2) or sys.argv[1]\n"
        f'w = tl.Worker("child", linger=600, resolver=ask); {SEND}',
        0,
    ),
    "a dropped worker with a slow resolver": (
        "w.close(); ask = lambda _: time.sleep(0.2) or sys.argv[1]\n"
        f'w = tl.Worker("child", linger=600, resolver=ask); {SEND}del w, ask',
        0,
    ),
    "an exit handler": (f"import atexit\n@atexit.register\ndef late(): {SEND}", 0),
}


@pytest.mark.parametrize(("ending", "status"), ENDINGS.values(), ids=ENDINGS)
def test_a_program_that_ends_waits_for_its_deliveries(parent, python, ending, status):
    program = python(CONNECT + ending, parent.address)
    assert arrives_late(parent, program)
    program.finish(status)


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_child_of_multiprocessing_waits_for_its_threads_and_deliveries(parent, python, method):
    text = f"""
        import multiprocessing

        def child(address):
            w = tl.Worker("child", linger=600)
            w.add_peer("parent", address)
            def late():
                time.sleep(0.1)
                {SEND}
            threading.Thread(target=late).start()

        if __name__ == "__main__":
            own = tl.Worker("own")
            multiprocessing.set_start_method("{method}")
            process = multiprocessing.Process(target=child, args=sys.argv[1:])
            process.start()
            process.join()
            sys.exit(process.exitcode)
    """
    program = python(text, parent.address, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert arrives_late(parent, program)
    program.finish()


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_child_waits_for_a_worker_that_an_import_made(parent, python, method):
    text = f"""
        import multiprocessing

        if __name__ != "__main__":
            w = tl.Worker("child", linger=600)

        def child(address):
            w.add_peer("parent", address)
            {SEND}
        if __name__ == "__main__":
            multiprocessing.set_start_method("{method}")
            # So the child imports this file, and no version runs the package's exit handler there.
            multiprocessing.set_forkserver_preload(["tensorlane"])
            process = multiprocessing.Process(target=child, args=sys.argv[1:])
            process.start()
            process.join()
            sys.exit(process.exitcode)
    """
    program = python(text, parent.address, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert arrives_late(parent, program)
    program.finish()


def test_an_exit_gives_up_after_the_linger_and_says_so(parent, python):
    program = python(CONNECT.replace("600", "0.1") + SEND, parent.address)
    program.finish(quiet=False)
    assert "closed with a delivery pending" in program.log


def test_a_program_that_ctrl_c_ends_does_not_linger(parent, python):
    program = python(CONNECT + SEND + 'w.recv("parent", "never")', parent.address)
    assert program.line() == "sent"
    program.send_signal(signal.SIGINT)
    program.finish(-signal.SIGINT, quiet=False)


def test_ctrl_c_cuts_the_linger_of_an_exit_short(parent, python):
    text = """
def watch():
    try:
        while w.start_recv("parent", "open"):
            time.sleep(0.01)
    finally:
        os.write(1, b"closing\\n")
threading.Thread(target=watch, daemon=True).start()
"""
    program = python(CONNECT + SEND + text, parent.address)
    assert (program.line(), program.line()) == ("sent", "closing")
    program.send_signal(signal.SIGINT)
    program.finish(quiet=False)
    assert "closed with a delivery pending" in program.log
    assert "Traceback" not in program.log


def test_daemon_threads_and_live_objects_do_not_disturb_the_exit(python):
    text = """
        import logging
        logging.disable()
        a = tl.Worker("a", linger=0)

        def resolver(name):
            while name == "nobody":
                time.sleep(0.001)

        b = tl.Worker("b", linger=0, resolver=resolver)
        a.add_peer("b", b.address)

        def forever(call):
            while True:
                try:
                    call()
                except Exception:
                    pass

        a.send("b", "mapped", tl.empty(1 << 20, "uint8"))
        lease = np.from_dlpack(b.recv("a", "mapped", mapped=True))
        kept = [b.start_recv("nobody", "x", out=np.ones(1)), a.publish("w", np.ones(1)), lease]
        kept.append(kept)
        for call in (
            lambda: b.recv("a", "never"),
            lambda: a.send("b", "x", np.ones(1 << 18)).wait(),
            lambda: b.recv("a", "x", out=np.ones(1 << 18)),
        ):
            threading.Thread(target=forever, args=[call], daemon=True).start()
        b.fetch("a", "w")
    """
    for _ in range(5):
        python(text).finish()


IN_PYTHON_CODE = {
    "__dlpack__": 'w.send("a", "x", Slow())',
    "a mapping": 'w.publish("x", SlowDict())',
    "__index__": 'w.recv("a", "x", step=Slow())',
    "__float__": 'w.recv("a", "x", timeout=Slow())',
    "an iterator": "tl.pages(np.ones(1), map(linger, [0]))",
    "a destructor": 'w.start_recv("a", "x", out=np.ones(1).view(SlowToFree))',
    "a wait": 'entered.set(); w.recv("a", "x")',
    "asyncio": "asyncio.run(gather())",
}


@pytest.mark.parametrize("call", IN_PYTHON_CODE.values(), ids=IN_PYTHON_CODE)
def test_a_daemon_thread_that_the_exit_finds_inside_a_call_ends_silently(python, call):
    text = f"""
        import asyncio, collections
        w, entered = tl.Worker("a", linger=0), threading.Event()

        def linger(*_, sleep=time.sleep, **__):
            entered.set()
            while True:
                sleep(0.001)

        class Slow:
            __dlpack__ = __index__ = __float__ = linger

        class SlowDict(collections.UserDict):
            items = linger

        class SlowToFree(np.ndarray):
            __del__ = linger

        class Last:
            # Gives the thread time to wake while the interpreter is ending.
            def __del__(self, sleep=time.sleep):
                sleep(0.05)

        async def gather():
            async with w:
                receives = asyncio.gather(*[w.start_recv("a", "x") for _ in range(20)])
                asyncio.get_running_loop().call_soon(entered.set)
                await receives

        def work():
            {call}

        sys.last = Last()
        threading.Thread(target=work, daemon=True).start()
        entered.wait()
    """
    python(text).finish()


def test_a_forked_child_cannot_use_or_harm_its_parents_workers(python):
    text = """
        a, b = tl.Worker("a"), tl.Worker("b")
        a.add_peer("b", b.address)
        source = tl.empty(1 << 20, "uint8")
        np.asarray(source)[:] = 3
        delivery = a.send("b", "mapped", source)
        lease = b.recv("a", "mapped", mapped=True)
        view = np.from_dlpack(lease)
        receive, publication = b.start_recv("a", "x"), a.publish("w", source)

        if os.fork() == 0:
            for call in lambda: a.send("b", "x", None), receive.wait, publication.withdraw, a.stats:
                try:
                    call()
                except tl.FailedPrecondition as error:
                    print(error.remedy)
            with tl.Worker("c") as c:
                c.add_peer("b", b.address)
                c.send("b", "from the child", view[:2]).wait()
            a.close()
            del a, b, delivery, lease, view, receive, publication
            sys.exit()

        print(np.asarray(b.recv("c", "from the child")), os.wait()[1])
        a.send("b", "x", np.ones(1))
        print(np.asarray(receive.wait()), b.fetch("a", "w").shape, delivery.done())
        del lease, view
    """
    lines = python(text, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"}).finish().splitlines()
    assert lines == ["make a new Worker in this process"] * 4 + [
        "[3 3] 0",
        "[1.] (1048576,) False",
    ]
