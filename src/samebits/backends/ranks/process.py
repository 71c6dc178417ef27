"""A rank's process: it joins the others, takes its cores, and obeys the engine until that ends."""

import contextlib
import ctypes
import os
import queue
import re
import resource
import signal
import socket
import threading
import time
import traceback
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

from ...util import host, numa
from ...util.errors import EngineError
from ...util.logs import log_to_stderr
from .exchange import MpiExchange
from .group import FAILURE, PROGRESS, Command, Settings
from .launch import VARIABLE

BEAT_SECONDS = 0.25
SET_PARENT_DEATH_SIGNAL = 1


def main() -> None:
    # On Linux, even a stopped rank dies with its launcher.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    import mpi4py

    mpi4py.rc.thread_level = "serialized"  # any one thread may take a gather
    from mpi4py import MPI

    log_to_stderr()
    world, (address, port, key) = MPI.COMM_WORLD, os.environ[VARIABLE].split()
    connection = Client((address, int(port)), authkey=key.encode())
    with socket.socket(fileno=os.dup(connection.fileno())) as same:
        same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    connection.send((world.rank, world.size))
    server = Server(connection)
    settings: Settings = server.inbox.get()
    machine: Any = world.Split_type(MPI.COMM_TYPE_SHARED)
    threads = _take_cores(machine.rank, machine.allgather(host.allowed_cpus()))
    from .rank import Rank

    exchange = MpiExchange(world, settings.layout)
    machine.Barrier()
    _unlink_shared_memory()
    rank = Rank(exchange, settings.threads or threads, settings.packs, machine.size)
    server.serve(rank, world.rank)
    MPI.Finalize()
    os._exit(0)


def _unlink_shared_memory() -> None:
    """Remove the names of MPICH's mapped files, which would outlive a rank that is killed."""
    with contextlib.suppress(OSError):  # only Linux has the table
        for name in re.findall(r"/dev/shm/mpich\S+$", Path("/proc/self/maps").read_text(), re.M):
            Path(name).unlink(missing_ok=True)


def _take_cores(place: int, allowed: list[set[int]]) -> int:
    """Pin this process, and return its threads. `allowed` has the CPUs of each rank here."""
    quota = host.usable_cores()
    if all(cpus == allowed[0] for cpus in allowed):  # or else the launcher has pinned the ranks
        quota = max(quota // len(allowed), 1)
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, numa.cpus_for(place, len(allowed), allowed[0]))
    return min(host.best_thread_count(), quota)


class Server:
    """Takes commands from the engine as they come, so that the engine never waits to send."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._sending = connection, threading.Lock()
        self.inbox = queue.SimpleQueue[Any]()
        self._obeyed, self._is_loading = 0, False
        threading.Thread(target=self._listen, daemon=True).start()

    def serve(self, rank: Any, number: int) -> None:
        threading.Thread(target=self._beat, args=(rank.backend,), daemon=True).start()
        while (commands := self.inbox.get()) is not None:
            for command in commands:
                if number in command.ranks:
                    self._obey(rank, command)

    def _obey(self, rank: Any, command: Command) -> None:
        self._is_loading = command.name == "call"
        try:
            value = getattr(rank, command.name)(*command.arguments)
        except Exception as error:
            is_expected = isinstance(error, ValueError | OSError | MemoryError)
            value = error if is_expected else EngineError(traceback.format_exc())
            if command.ticket is None:  # other ranks may be waiting for this one's part
                self._send(FAILURE, f"{type(error).__name__}: {value}")
                threading.Event().wait()
        self._obeyed, self._is_loading = self._obeyed + 1, False
        if command.ticket is not None:
            self._send(command.ticket, value)

    def _send(self, ticket: int, value: Any) -> None:
        with self._sending, contextlib.suppress(OSError):  # the listener ends the process
            self._connection.send((ticket, value))

    def _listen(self) -> None:
        try:
            while True:
                self.inbox.put(self._connection.recv())
        except (EOFError, OSError):  # the engine has gone, however it went
            os._exit(1)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def _beat(self, backend: Any) -> None:
        """Report progress. A wait for another rank is none."""
        reported = None
        while True:
            usage = resource.getrusage(resource.RUSAGE_SELF)
            reading = (usage.ru_minflt, usage.ru_majflt, usage.ru_inblock) * self._is_loading
            if (progress := (self._obeyed, backend.tasks_done(), reading)) != reported:
                self._send(PROGRESS, None)
            reported = progress
            time.sleep(BEAT_SECONDS)


if __name__ == "__main__":
    main()
