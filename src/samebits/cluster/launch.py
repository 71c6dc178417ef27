"""Starts a replica's ranks on the nodes that Ray has chosen. It is called as `mpiexec` would be:

python -m samebits.cluster.launch RAY_ADDRESS OWN_ADDRESS NODE_ID,NODE_ID,... -n COUNT PROGRAM...
"""

import logging
import shlex
import shutil
import subprocess
import sys
import threading
from collections import Counter

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..backends.ranks.launch import mpi_program

PROXY_LINE = b"HYDRA_LAUNCH: "  # starts the line with the command for one node


def launcher_for(nodes: list[str], own: str) -> str:
    """The `rank_launcher` that puts a rank on each of these nodes."""
    address = ray.get_runtime_context().gcs_address
    return shlex.join([sys.executable, "-P", "-m", __name__, address, own, ",".join(nodes)])


def main(address: str, own: str, nodes: str, *program: str) -> int:
    ray.init(address, logging_level=logging.WARNING, _node_ip_address=own)
    ranks = Counter(nodes.split(","))
    addresses = {x["NodeID"]: x["NodeManagerAddress"] for x in ray.nodes()}
    hosts = ",".join(f"{addresses[node]}:{count}" for node, count in ranks.items())
    command = [mpi_program("mpiexec"), "-launcher", "manual", "-hosts", hosts]
    command += ["-localhost", own, *program]
    mpiexec = subprocess.Popen(command, stdout=subprocess.PIPE)
    assert mpiexec.stdout
    try:
        lines = (x.removeprefix(PROXY_LINE) for x in mpiexec.stdout if x.startswith(PROXY_LINE))
        run, proxies = ray.remote(_run), []
        for node, line in zip(ranks, lines, strict=False):
            # The replica's placement group has reserved the cores.
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            task = run.options(num_cpus=0, max_retries=0, scheduling_strategy=there)
            proxies.append(task.remote(line.decode().split()))
        relay = (mpiexec.stdout, sys.stderr.buffer)
        threading.Thread(target=shutil.copyfileobj, args=relay, daemon=True).start()
        ray.get(proxies)
        return mpiexec.wait()
    finally:
        mpiexec.kill()


def _run(command: list[str]) -> None:
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
