"""Divides a machine's cores among ranks, so that each rank's memory lies beside its cores."""

from collections import defaultdict
from collections.abc import Set
from pathlib import Path

from .host import ROOT, core_of


def cpus_for(rank: int, ranks: int, allowed: Set[int], root: Path = ROOT) -> set[int]:
    """The CPUs of one of a machine's ranks: whole memory nodes, or whole cores of one node.

    Linux puts a page on the node that first writes it, so a rank is pinned before it loads.
    """
    by_node = defaultdict[int, set[int]](set)
    for cpu in allowed:
        links = (root / f"sys/devices/system/cpu/cpu{cpu}").glob("node[0-9]*")
        by_node[next((int(x.name.removeprefix("node")) for x in links), 0)].add(cpu)
    nodes = [by_node[number] for number in sorted(by_node)]
    if ranks <= len(nodes):
        return _share(nodes, rank, ranks)
    node_of = [other * len(nodes) // ranks for other in range(ranks)]
    node, cores = node_of[rank], defaultdict[str, set[int]](set)
    for cpu in sorted(nodes[node]):
        cores[core_of(cpu, root)].add(cpu)
    if node_of.count(node) > len(cores):
        return nodes[node]
    return _share(list(cores.values()), rank - node_of.index(node), node_of.count(node))


def _share(groups: list[set[int]], part: int, parts: int) -> set[int]:
    return set().union(*groups[len(groups) * part // parts : len(groups) * (part + 1) // parts])
