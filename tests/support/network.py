"""Network namespaces with no way out. Ray asks cloud metadata addresses where it is running."""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import sys

import pytest

from .serving import wait_for

CLONE_NEWNET = 0x40000000


def unavailable(reason):
    """Skip a test, or fail it in CI, where a skip would go unnoticed."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def ip(*arguments, inside=()):
    subprocess.run([*inside, "ip", *map(str, arguments)], check=True, capture_output=True)


@contextlib.contextmanager
def sealed():
    """Move this thread, and the threads and processes that it starts, into a new namespace.

    That takes root, or a process under `unshare --user --map-root-user --net`, as in the Makefile.
    """
    if sys.platform != "linux" or not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        unavailable("Ray runs only in a network namespace, which needs Linux and iproute2")
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(CLONE_NEWNET):
            reason = os.strerror(ctypes.get_errno())
            unavailable(f"Ray runs only in a network namespace, and making one failed: {reason}")
        try:
            ip("link", "set", "lo", "up")
            assert reaches_nothing()
            yield
        finally:
            assert libc.setns(outside.fileno(), CLONE_NEWNET) == 0


def reaches_nothing():
    routes = subprocess.run(["ip", "route"], capture_output=True, check=True).stdout
    return not routes and "lo" in dict(socket.if_nameindex()).values()


@contextlib.contextmanager
def neighbour(here, there):
    """A second namespace, across a veth pair. Yields the prefix that runs a command in it."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        ours = os.readlink("/proc/thread-self/ns/net")
        wait_for(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != ours)
        inside = ["nsenter", "--target", str(holder.pid), "--net"]
        try:
            ip("link", "add", "near", "type", "veth", "peer", "name", "far", "netns", holder.pid)
        except subprocess.CalledProcessError as error:
            unavailable(f"a veth pair could not be made: {error.stderr.decode().strip()}")
        for link, address, prefix in (("near", here, ()), ("far", there, inside)):
            ip("address", "add", f"{address}/24", "dev", link, inside=prefix)
            ip("link", "set", link, "up", inside=prefix)
        ip("link", "set", "lo", "up", inside=inside)
        yield inside


def bytes_crossed():
    """What the veth pair has carried, in both directions."""
    with open("/proc/thread-self/net/dev") as table:
        [counts] = [line.split(":")[1].split() for line in table if "near:" in line]
    return int(counts[0]) + int(counts[8])
