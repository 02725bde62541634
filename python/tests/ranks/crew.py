"""Groups of forked ranks that run what they are told, so that torch is imported only once."""

import multiprocessing
import tempfile
import traceback

import torch
import torch.distributed as dist


def _serve(cls, pipe, store, rank, size, arguments):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    actor = cls(rank, size, *arguments)
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send((True, getattr(actor, method)(*arguments)))
        except Exception:
            pipe.send((False, traceback.format_exc()))


class Crew:
    """`size` processes in one process group, each with `cls(rank, size, *arguments)`."""

    def __init__(self, cls, size, *arguments):
        self.folder, self.pipes, self.processes = tempfile.TemporaryDirectory(), [], []
        for rank in range(size):
            ours, theirs = multiprocessing.Pipe()
            arguments_of_rank = cls, theirs, f"{self.folder.name}/store", rank, size, arguments
            process = multiprocessing.get_context("fork").Process(
                target=_serve, args=arguments_of_rank, daemon=True
            )
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def __call__(self, method, *arguments):
        for pipe in self.pipes:
            pipe.send((method, arguments))
        results = []
        for pipe in self.pipes:
            succeeded, result = pipe.recv()
            assert succeeded, result
            results.append(result)
        return results

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()
