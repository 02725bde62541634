"""The life of the process: the daemon thread, logs, forks and the exit."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable

from . import _native

_logger = logging.getLogger("tensorlane")


class _State:
    """Per-process state, which a forked child replaces."""

    def __init__(self) -> None:
        self.started = False
        self.exiting_thread: int | None = None
        # Keeps records in order. Reentrant, because a handler or a signal may close a worker.
        self.logging = threading.RLock()
        self.starting = threading.RLock()
        self.closers: set[Callable[[float | None], None]] = set()


_state = _State()


def start() -> None:
    """Prepares this process for its first worker."""
    with _state.starting:
        if _state.started:
            return
        try:
            threading.Thread(target=_run_deferred, name="tensorlane-deferred", daemon=True).start()
        except RuntimeError:
            # No thread can start in an exit handler. The program's own calls do its work then.
            return
        _state.started = True
    # Every child of multiprocessing has this module before it runs any of the program.
    if "multiprocessing.util" in sys.modules:
        from multiprocessing import parent_process, util

        def finalize(_: _State) -> None:
            # Its forked children end with `os._exit`, which runs no exit handlers.
            util.Finalize(None, _exit_child, exitpriority=-1000)

        if parent_process():
            finalize(_state)
        # A child that is still importing has no parent yet, and will clear its finalizers.
        util.register_after_fork(_state, finalize)


def _run_deferred() -> None:
    while _state.exiting_thread is None:
        _native.wait_for_deferred()
        flush_logs()


def flush_logs() -> None:
    """Logs the records that the engine has queued."""
    with _state.logging:
        # A thread that is stopped while it holds the lock of `stderr` aborts the exit.
        if another_thread_is_exiting():
            return
        for level, message in _native.take_records():
            _logger.log(level, "%s", message)


def resolve(resolver: Callable[[str], object], name: str, reply: Callable[[object], None]) -> None:
    """Asks a worker's resolver, on a thread that it may block."""

    def ask() -> None:
        try:
            reply(resolver(name))
        except Exception as error:
            reply(error)

    try:
        threading.Thread(target=ask, name="tensorlane-resolver", daemon=True).start()
    except RuntimeError:
        # No thread can start during the exit, where a delivery may still need its address.
        ask()


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def another_thread_is_exiting() -> bool:
    """Whether another thread is ending the program."""
    return _state.exiting_thread not in (None, threading.get_ident())


def silent_exit() -> SystemExit:
    """The exception that ends a daemon thread during the exit, with no traceback."""
    asyncio = sys.modules.get("asyncio")
    if asyncio and (loop := asyncio._get_running_loop()):
        # The loop would report each of its other tasks.
        loop.set_exception_handler(lambda *_: None)
    return SystemExit()


def before_exit() -> set[Callable[[float | None], None]]:
    """What is called with a timeout at the exit, before the workers close."""
    return _state.closers


def _exit() -> None:
    _state.exiting_thread = threading.get_ident()
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    # At a prompt, an interrupt ends a statement and not the program.
    timeout = 0 if interrupted and not hasattr(sys, "ps1") else None
    try:
        for close in list(_state.closers):
            close(timeout)
        _native.close_all(timeout)
    except KeyboardInterrupt:
        _native.close_all(0)
    flush_logs()


def _exit_child() -> None:
    # Some versions of multiprocessing finalize before they wait for the child's threads.
    wait_for_threads = getattr(threading, "_shutdown", None)
    if wait_for_threads and threading.main_thread().is_alive():
        wait_for_threads()
    _exit()


def _forget_parent() -> None:
    global _state
    _state = _State()


atexit.register(_exit)
os.register_at_fork(after_in_child=_forget_parent)
