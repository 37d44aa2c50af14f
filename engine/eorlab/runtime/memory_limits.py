"""Memory left under the limits of containers, batch schedulers and `ulimit`. `psutil` reports only the host's."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

PROC_DIRECTORY = Path("/proc/self")


@dataclass(frozen=True)
class CgroupInterface:
    """File names of one cgroup version. `cache_keys` are the entries of `memory.stat` that the kernel can reclaim."""

    limit_files: tuple[str, ...]
    usage_file: str
    cache_keys: tuple[str, ...]


# By filesystem type. A process above `memory.high` is not killed, but is throttled until it makes no progress.
CGROUP_INTERFACES = {
    "cgroup": CgroupInterface(
        ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
    "cgroup2": CgroupInterface(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
}


def get_cgroup_available_bytes() -> float:
    """Return the minimum over this process's memory cgroup and its ancestors, or infinity if none has a limit.

    Slurm sets the limit on the job's cgroup and runs the process in a descendant that has none.
    """
    return min((_read_available_bytes(*cgroup) for cgroup in _iter_memory_cgroups()), default=math.inf)


def get_rlimit_available_bytes() -> float:
    """Return the bytes that can still be mapped under RLIMIT_AS and RLIMIT_DATA, or infinity if neither is set."""
    if not psutil.LINUX:
        return math.inf
    process = psutil.Process()
    usage, available_bytes = process.memory_info(), math.inf
    for resource, used_bytes in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
        soft_limit, _ = process.rlimit(resource)
        if soft_limit != psutil.RLIM_INFINITY:
            available_bytes = min(available_bytes, max(0, soft_limit - used_bytes))
    return available_bytes


def _iter_memory_cgroups() -> Iterator[tuple[Path, CgroupInterface]]:
    """Yield the directory of this process's memory cgroup and of each ancestor up to the mount point."""
    cgroup_paths = {}
    for line in _read_lines(PROC_DIRECTORY / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read_lines(PROC_DIRECTORY / "mountinfo"):
        mount_fields, _, filesystem_fields = line.partition(" - ")
        filesystem, *_, options = filesystem_fields.split(" ")
        if filesystem not in cgroup_paths or (filesystem == "cgroup" and "memory" not in options.split(",")):
            continue
        # A container mounts a subtree of the hierarchy, whose path is `mount_root`.
        mount_root, mount_point = mount_fields.split(" ")[3:5]
        if cgroup_paths[filesystem].is_relative_to(mount_root):
            relative_path = cgroup_paths[filesystem].relative_to(mount_root)
            for ancestor in (relative_path, *relative_path.parents):
                yield Path(mount_point, ancestor), CGROUP_INTERFACES[filesystem]


def _read_available_bytes(directory: Path, interface: CgroupInterface) -> float:
    limits = [int(line) for name in interface.limit_files for line in _read_lines(directory / name) if line != "max"]
    if not limits:
        return math.inf
    used_bytes = sum(map(int, _read_lines(directory / interface.usage_file)))
    statistics = dict(line.split() for line in _read_lines(directory / "memory.stat"))
    cache_bytes = sum(int(statistics.get(key, 0)) for key in interface.cache_keys)
    return max(0, min(limits) - max(0, used_bytes - cache_bytes))


def _read_lines(path: Path) -> list[str]:
    """Return the lines of `path`, or [] if it is absent: only Linux has /proc, and a root cgroup has no limits."""
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:
        return []
