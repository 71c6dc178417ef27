"""Starts a replica's ranks on the nodes that Ray has chosen. It is called as `mpiexec` would be:

python -m samebits.cluster.launch RAY_ADDRESS NODE_ID,NODE_ID,... -n COUNT PROGRAM...
"""

import logging
import shlex
import shutil
import subprocess
import sys
from collections import Counter

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..backends.ranks.launch import mpi_program

PROXY_LINE = b"HYDRA_LAUNCH: "  # starts the line with the command for one node


def launcher_for(nodes: list[str]) -> str:
    """The `rank_launcher` that puts a rank on each of these nodes."""
    address = ray.get_runtime_context().gcs_address
    return shlex.join([sys.executable, "-P", "-m", __name__, address, ",".join(nodes)])


def main(address: str, nodes: str, *program: str) -> int:
    ray.init(address, logging_level=logging.WARNING)
    ranks, addresses = (
        Counter(nodes.split(",")),
        {x["NodeID"]: x["NodeManagerAddress"] for x in ray.nodes()},
    )
    hosts = ",".join(f"{addresses[node]}:{count}" for node, count in ranks.items())
    command = [mpi_program("mpiexec"), "-launcher", "manual", "-hosts", hosts]
    command += ["-localhost", ray.util.get_node_ip_address(), *program]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as mpiexec:
        assert mpiexec.stdout
        # The replica's placement group has reserved the cores.
        run = ray.remote(num_cpus=0, max_retries=0)(_run)
        proxies = (x.removeprefix(PROXY_LINE) for x in mpiexec.stdout if x.startswith(PROXY_LINE))
        _running = [
            run.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote(
                proxy
            )
            for node, proxy in zip(ranks, proxies, strict=False)
        ]
        shutil.copyfileobj(mpiexec.stdout, sys.stderr.buffer)
    return mpiexec.returncode


def _run(command: bytes) -> None:
    subprocess.run(command.split(), stdin=subprocess.DEVNULL, check=False)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
