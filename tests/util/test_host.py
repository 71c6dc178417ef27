"""Cores and memory, inside containers too."""

import os
import resource

import pytest
from support.checkpoints import write_model

from samebits import LLM
from samebits.util import host

GIB = 2**30


def fake_root(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": membership, "proc/meminfo": f"MemAvailable: {64 * 2**20} kB"}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "450000 100000"}, 4),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/unseen", {"cpu/cpu.cfs_quota_us": 200, "cpu/cpu.cfs_period_us": 100}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 8),
    ],
)
def test_cores_follow_the_mask_and_the_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert host.usable_cores(fake_root(tmp_path, membership, files)) == cores


@pytest.mark.parametrize(
    ("cores", "quota", "threads"),
    [
        ([(2, 1024)] * 8, "max", 8),
        ([(2, 1024)] * 8, 3, 3),
        ([(2, 1024)], "max", 2),
        ([(2, 1024)] * 3, "max", 4),
        ([(1, 1024)] * 4 + [(1, 380)] * 4, "max", 4),
        ([(2, 1024)] * 8 + [(1, 700)] * 16, "max", 24),
        ([(1, "")] * 6, "max", 6),
    ],
)
def test_threads_prefer_physical_and_fast_cores(tmp_path, monkeypatch, cores, quota, threads):
    """`cores` has each core's hyperthreads and its speed."""
    cpus = [(core, speed) for core, (count, speed) in enumerate(cores) for _ in range(count)]
    for cpu, (core, speed) in enumerate(cpus):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        (folder / "topology").mkdir(parents=True)
        siblings = (str(other) for other, x in enumerate(cpus) if x[0] == core)
        (folder / "topology/thread_siblings_list").write_text(",".join(siblings))
        (folder / "cpu_capacity").write_text(str(speed))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(len(cpus)), raising=False)
    assert host.best_thread_count(fake_root(tmp_path, "0::/", {"cpu.max": f"{quota} 1"})) == threads


@pytest.mark.parametrize(
    ("membership", "files", "gib"),
    [
        ("0::/", {"memory.max": "max"}, 64),
        ("0::/a", {"a/memory.max": 4 * GIB, "a/memory.stat": f"anon {GIB}\nfile {GIB}"}, 3),
        ("0::/a", {"a/memory.max": "max", "a/memory.high": 5 * GIB}, 5),
        ("4:memory:/a/b", {"memory/a/memory.limit_in_bytes": 2 * GIB}, 2),
    ],
)
def test_memory_follows_the_cgroup(tmp_path, membership, files, gib):
    assert host.free_memory(fake_root(tmp_path, membership, files)) == gib * GIB


def stat(figures):
    return "\n".join(f"{name} {gib * GIB}" for name, gib in figures.items())


@pytest.mark.parametrize(
    ("charged", "figures", "free"),
    [
        (7, {"file": 6, "shmem": 6}, 1),
        (7, {"file": 6, "active_file": 2, "inactive_file": 4}, 7),
        (7, {"file": 6, "inactive_file": 2, "unevictable": 4}, 3),
        (4, {"slab_reclaimable": 2, "slab_unreclaimable": 1}, 6),
        (9, {"file": 8, "shmem": 8}, 0),
    ],
)
def test_only_what_a_cgroup_can_reclaim_counts_as_free(tmp_path, charged, figures, free):
    files = {"max": 8 * GIB, "current": charged * GIB, "stat": stat({"anon": 1} | figures)}
    root = fake_root(tmp_path, "0::/", {f"memory.{name}": x for name, x in files.items()})
    assert host.free_memory(root) == free * GIB


@pytest.mark.parametrize(("kind", "free"), [("shmem", 1), ("unevictable", 1), ("active_file", 7)])
def test_so_it_is_in_a_cgroup_of_the_first_version(tmp_path, kind, free):
    files = {"limit_in_bytes": 8 * GIB, "usage_in_bytes": 7 * GIB}
    files["stat"] = stat({"total_rss": 1, "total_cache": 6, f"total_{kind}": 6})
    files = {f"memory/memory.{name}": x for name, x in files.items()}
    assert host.free_memory(fake_root(tmp_path, "4:memory:/", files)) == free * GIB


@pytest.mark.parametrize(("limited", "free"), [(resource.RLIMIT_AS, 5), (resource.RLIMIT_DATA, 7)])
def test_memory_follows_a_ulimit(tmp_path, monkeypatch, limited, free):
    root, unlimited = fake_root(tmp_path, "0::/", {}), resource.RLIM_INFINITY
    (root / "proc/self/status").write_text(f"VmSize:\t {3 * 2**20} kB\nVmData:\t {2**20} kB\n")
    limits = {limited: 8 * GIB}
    monkeypatch.setattr(resource, "getrlimit", lambda x: (limits.get(x, unlimited), unlimited))
    assert host.free_memory(root) == free * GIB


def test_the_default_cache_fits_in_what_is_free(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: GIB)
    llm = LLM(write_model(tmp_path, max_position_embeddings=2**19))
    size = llm.engine.last_step.free_blocks * 16 * 2 * 2 * 2 * 24 * 2
    assert GIB // 4 < size < GIB // 2
