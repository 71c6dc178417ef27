"""Starts the ranks' processes, and accepts their connections."""

import contextlib
import os
import secrets
import select
import shlex
import shutil
import signal
import socket
import struct
import subprocess
import sys
import sysconfig
import time
from importlib.util import find_spec
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import NamedTuple

from ...util.process import child_environment

VARIABLE = "SAMEBITS_ENGINE"  # the engine's address, port and key, for its ranks
ADVICE = 'ranks need MPI: pip install ".[mpi]"'
# Ranks of one machine use shared memory, so MPI's libraries need open no port beyond loopback.
ON_ONE_MACHINE = {"UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}
HANDSHAKE_SECONDS, ENDING_SECONDS, LEAST_START_SECONDS = 5, 5, 60


class Link(NamedTuple):
    peer: socket.socket
    connection: Connection


def mpi_program(name: str) -> str:
    """The path of one of the programs in MPICH's wheel."""
    search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if not (path := shutil.which(name, path=search)):
        raise ValueError(ADVICE)
    return path


class Launch:
    """Running ranks. `links` is in the order of their numbers."""

    def __init__(self, count: int, launcher: str | None, address: str | None, patience: float):
        if not find_spec("mpi4py"):
            raise ValueError(ADVICE)
        self._is_local, self._key = not launcher, secrets.token_hex()
        command = shlex.split(launcher) if launcher else [mpi_program("mpiexec.gforker")]
        command += ["-n", str(count), sys.executable, "-P", "-m", f"{__package__}.process"]
        self._links: dict[int, Link] = {}
        try:
            address = socket.gethostbyname(address or socket.gethostname()) if launcher else None
            with socket.create_server((address or "127.0.0.1", 0), backlog=count) as listener:
                environment = (ON_ONE_MACHINE if self._is_local else {}) | child_environment()
                environment[VARIABLE] = "{} {} {}".format(*listener.getsockname(), self._key)
                # In a session of its own, so that Ctrl-C interrupts only the engine.
                self._process = subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
                )
                self._accept_all(listener, count, patience and max(patience, LEAST_START_SECONDS))
        except OSError as error:
            raise ValueError(f"cannot start the ranks with {command[0]}: {error}") from None
        self.links = [self._links[rank] for rank in range(count)]

    def end(self, is_clean: bool = False) -> None:
        """End every rank, and wait until each has gone.

        A launcher gets time to end the ranks on other machines. If they are idle, they end by
        themselves, so that it reports no fault.
        """
        if is_clean and not self._is_local:
            for link in self._links.values():
                with contextlib.suppress(OSError):
                    link.connection.send(None)
            self._wait()
        for ending in (signal.SIGKILL,) if self._is_local else (signal.SIGTERM, signal.SIGKILL):
            if self._process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._process.pid, ending)
                self._wait()
        deadline = time.monotonic() + ENDING_SECONDS
        for peer, _ in self._links.values():
            with peer, contextlib.suppress(OSError):
                (closing := select.poll()).register(
                    peer, getattr(select, "POLLRDHUP", select.POLLIN)
                )
                closing.poll(1000 * max(deadline - time.monotonic(), 0))
                peer.shutdown(socket.SHUT_RDWR)

    def _wait(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(ENDING_SECONDS)

    def _accept_all(self, listener: socket.socket, count: int, patience: float) -> None:
        listener.settimeout(0.05)
        began = time.monotonic()
        try:
            while len(self._links) < count:
                if (status := self._process.poll()) is not None:
                    raise OSError(f"it ended with status {status}")
                if patience and time.monotonic() - began > patience:
                    raise OSError(f"only {len(self._links)} of {count} came within {patience:g} s")
                with contextlib.suppress(TimeoutError):
                    self._greet(listener.accept()[0], count)
        except BaseException:
            self.end()
            raise

    def _greet(self, peer: socket.socket, count: int) -> None:
        """Take a connection that proves that it has the key. Nothing is unpickled before that."""
        connection = Connection(os.dup(peer.fileno()))
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        _limit_reads(peer, HANDSHAKE_SECONDS)
        try:
            deliver_challenge(connection, self._key.encode())
            answer_challenge(connection, self._key.encode())
            rank, size = connection.recv()
        except (AuthenticationError, AssertionError, EOFError, OSError):
            return peer.close()
        _limit_reads(peer, 0)
        self._links[rank] = Link(peer, connection)
        if size != count:
            raise OSError(f"a rank counts {size} ranks, not {count}; the launcher must suit MPICH")


def _limit_reads(peer: socket.socket, seconds: int) -> None:
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))
