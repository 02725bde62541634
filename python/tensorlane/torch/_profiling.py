"""Events for torch.profiler."""

import threading

import torch


class Event:
    """An asynchronous event with its tensor's shape, like those of Gloo's sends and receives."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        record = torch._C._autograd._record_function_with_args_enter(name, tensor)
        self._thread = threading.get_ident()
        self._ended: torch.futures.Future[None] = torch.futures.Future()
        # This carries the profiler's state, which is per thread, to the one that ends the event.
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, self._ended)

    def end(self) -> None:
        if threading.get_ident() != self._thread:
            self._ended.set_result(None)
            return
        # The profiler takes an event that ends on its own thread for one that nests in its caller.
        other = threading.Thread(target=self._ended.set_result, args=[None], daemon=True)
        other.start()
        other.join()


def is_profiling() -> bool:
    return torch._C._autograd._profiler_enabled()
