"""The cores and memory that this process may really use, inside a container too."""

import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def usable_cores(root: Path = ROOT) -> int:
    """The smaller of the affinity mask and the cgroup quota, rounded down, and at least one."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        words = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdigit():
            cores = min(cores, int(words[0]) // int(words[1]))
    return max(cores, 1)


def free_memory(root: Path = ROOT) -> int:
    """Bytes that can still be taken before the host or a cgroup runs out."""
    free = _field(root / "proc/meminfo", "MemAvailable:") * 1024
    free = free or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for group in _cgroups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            # Cached files give way under pressure, so only anonymous memory counts as used.
            stat = group / "memory.stat"
            free = min(free, int(limit[0]) - (_field(stat, "anon") or _field(stat, "total_rss")))
    return max(free, 0)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders, v1 and v2, with their ancestors, whose limits bind too."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _field(path: Path, name: str) -> int:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else 0
