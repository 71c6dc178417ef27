"""How replicas divide a machine: each reserves cores from Ray, and memory in proportion."""

import importlib.util
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..config import EngineConfig
from ..loading.cache_size import working_memory
from ..util import host

Node = Mapping[str, float]  # a node's resources, by Ray's names


def choose_device(config: EngineConfig, nodes: list[Node]) -> EngineConfig:
    """The config with one device for all replicas, because the back end is part of the
    fingerprint.
    """
    if config.device != "auto":
        return config
    has_gpu = any(node.get("GPU") for node in nodes) and importlib.util.find_spec("triton")
    usable = has_gpu and not config.cpu_only
    # The GPUs may be on other nodes, so each replica tries its own, and fails if that is faulty.
    return replace(config, device="cuda" if usable else "cpu")


def placement(config: EngineConfig, engines: int, nodes: list[Node]) -> dict[str, Any]:
    """The options of a deployment that reserve each replica's resources.

    Ray places all the ranks of a replica together, on as few nodes as it can.
    """
    each = reservation(config, engines * config.ranks, nodes)
    if config.ranks == 1:
        return {"ray_actor_options": each}
    bundles = [{"CPU": each["num_cpus"]}] * config.ranks
    return {"ray_actor_options": {"num_cpus": 0}, "placement_group_bundles": bundles}


def reservation(config: EngineConfig, engines: int, nodes: list[Node]) -> dict[str, float]:
    """The resources that each replica asks of Ray: by default, the most cores at which all replicas
    fit.
    """
    if config.device == "cuda":
        return {"num_gpus": 1, "num_cpus": config.threads or 0}
    if config.threads:
        return {"num_cpus": config.threads}
    sizes = [node["CPU"] for node in nodes if node.get("CPU")]
    shares = {size / count for size in sizes for count in range(1, engines + 1)}
    # Whole cores where there are enough, and otherwise hundredths.
    offers = {math.floor(x) or max(math.floor(100 * x), 1) / 100 for x in shares}
    fitting = (x for x in offers if sum(int(size / x + 1e-9) for size in sizes) >= engines)
    return {"num_cpus": max(fitting, default=1)}


def within_share(config: EngineConfig, cores: float, node: Node, weights: int) -> EngineConfig:
    """Threads and a cache for a replica whose every rank has `cores` of a node, and `weights`."""
    config = replace(config, threads=config.threads or max(int(cores), 1))
    if config.device == "cuda" or config.num_blocks or config.kv_cache_memory_bytes:
        return config
    # Free memory alone would mislead, since a cache takes its memory only as it fills.
    share = min(node["memory"] * cores / node.get("CPU", 1), host.free_memory())
    if (room := int(share) - weights - working_memory(config)) <= 0:
        raise ValueError(
            f"with {cores:g} of its node's cores a replica gets {share / 2**30:.2f} GiB of memory, "
            f"which leaves no cache beside {weights / 2**30:.2f} GiB of weights; use fewer "
            "replicas, more threads, or kv_cache_memory_bytes"
        )
    return replace(config, kv_cache_memory_bytes=room // 2 * config.pipeline_parallel_size)
