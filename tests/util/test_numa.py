import pytest

from samebits.util.numa import cpus_for


def machine(root, nodes):
    """A made-up topology. Each node is a list of cores, and each core a list of its CPUs."""
    for number, cores in nodes.items():
        for core in cores:
            for cpu in core:
                folder = root / f"sys/devices/system/cpu/cpu{cpu}"
                (folder / f"node{number}").mkdir(parents=True)
                (folder / "topology").mkdir()
                (folder / "topology/thread_siblings_list").write_text(",".join(map(str, core)))
    return {cpu for cores in nodes.values() for core in cores for cpu in core}


TWO_SOCKETS = {0: [[0, 4], [1, 5]], 1: [[2, 6], [3, 7]]}


@pytest.mark.parametrize(
    ("nodes", "allowed", "expected"),
    [
        (TWO_SOCKETS, None, [{0, 1, 4, 5}, {2, 3, 6, 7}]),
        (TWO_SOCKETS, None, [{0, 4}, {1, 5}, {2, 3, 6, 7}]),
        (TWO_SOCKETS, None, [set(range(8))]),
        (TWO_SOCKETS, {2, 3}, [{2}, {3}]),
        (TWO_SOCKETS, {0, 4}, [{0, 4}, {0, 4}]),
        ({0: [[0], [2]], 1: [[1], [3]]}, None, [{0, 2}, {1, 3}]),
        ({0: [[0]], 2: [[1]], 9: [[2]], 10: [[3]]}, None, [{0, 1}, {2, 3}]),
        ({}, {0, 1, 2}, [{0}, {1, 2}]),
    ],
)
def test_a_rank_gets_whole_nodes_or_whole_cores_of_one(tmp_path, nodes, allowed, expected):
    everything, count = machine(tmp_path, nodes), len(expected)
    assert [cpus_for(x, count, allowed or everything, tmp_path) for x in range(count)] == expected
