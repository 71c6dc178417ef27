"""The cores and memory that this process may really use, inside a container too."""

import os
import re
import resource
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")
# Up to this many threads, hyperthreads count as cores, since so few cannot keep memory busy.
FEW_THREADS = 4


def usable_cores(root: Path = ROOT) -> int:
    """The smaller of the affinity mask and the cgroup quota, rounded down, and at least one."""
    cores = len(allowed_cpus())
    for group in _cgroups(root, "cpu"):
        words = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdigit():
            cores = min(cores, int(words[0]) // int(words[1]))
    return max(cores, 1)


def best_thread_count(root: Path = ROOT) -> int:
    """How many threads the kernels should use: one for each physical core that is worth using.

    A product ends with its slowest thread, so slow cores count only if there are enough of them.
    The operating system then puts those threads on the fastest idle cores.
    """
    speeds: dict[str, int] = {}
    for cpu in allowed_cpus():
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        speed = _number(folder / "cpu_capacity") or _number(folder / "cpufreq/cpuinfo_max_freq")
        speeds[core_of(cpu, root)] = speed or 1
    usable, fastest_first = usable_cores(root), sorted(speeds.values(), reverse=True)
    if len(speeds) < FEW_THREADS:
        return min(usable, FEW_THREADS)
    counts = range(1, min(len(speeds), usable) + 1)
    return max(counts, key=lambda count: count * fastest_first[count - 1])


def free_memory(root: Path = ROOT) -> int:
    """Bytes that can still be taken before the host, a cgroup or a `ulimit` runs out."""
    available = _figures(root / "proc/meminfo")["MemAvailable:"] * 1024
    rooms = [available or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups(root, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if limit := _number(group / name):
                rooms.append(limit - _unreclaimable(group))
    for kind, used in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(limit - _figures(root / "proc/self/status")[used] * 1024)
    return max(min(rooms), 0)


def core_of(cpu: int, root: Path = ROOT) -> str:
    """A name that the hyperthreads of one core share."""
    siblings = _text(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings or str(cpu)


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _unreclaimable(group: Path) -> int:
    """The bytes that a cgroup is charged for, less the caches that the kernel can reclaim.

    Shared memory and locked pages count as "file" pages, but are on neither reclaim list.
    """
    stat = _figures(group / "memory.stat")
    if "anon" in stat:  # v2
        charged = _number(group / "memory.current")
        caches = stat["active_file"] + stat["inactive_file"] + stat["slab_reclaimable"]
        at_least = stat["anon"] + stat["shmem"]
    else:
        charged = _number(group / "memory.usage_in_bytes")
        # v1 has one figure for the kernel's memory, which is large only when it caches file names.
        kernel = _number(group / "memory.kmem.usage_in_bytes")
        caches = stat["total_active_file"] + stat["total_inactive_file"] + kernel
        at_least = stat["total_rss"] + stat["total_shmem"]
    return max(charged - caches, at_least)  # the files are not read at one instant


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders, v1 and v2, with their ancestors, whose limits bind too."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _number(path: Path) -> int:
    """The number in a file, or 0 if the file is missing or says "max"."""
    text = _text(path).strip()
    return int(text) if text.isdigit() else 0


def _figures(path: Path) -> Counter[str]:
    """The number after each line's first word."""
    lines = re.findall(r"^(\S+)[ \t]+(\d+)", _text(path), re.MULTILINE)
    return Counter({name: int(figure) for name, figure in lines})
