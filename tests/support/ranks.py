"""Layouts of ranks, and functions that tests run on a rank."""

import os

LAYOUTS = ("2 by 2", "1 by 2", "2 by 2", "3 by 1", "1 by 3")


def ranks(layout):
    """The options for "TENSOR by PIPELINE"."""
    tensor, pipeline = map(int, layout.split(" by "))
    return {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}


def pids_of(llm):
    group = llm.engine.parts.weights.backend.group
    return group.gather(group.everyone, "call", _pid)


def _pid(rank):
    return os.getpid()


def fail_a_write(rank):
    """Make the rank's second write from now on fail."""
    write, calls = rank.write_rows, []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise MemoryError
        write(*arguments)

    rank.write_rows = failing
