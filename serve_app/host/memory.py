"""How much of its memory this machine can still give to workers."""

from contextlib import suppress
from pathlib import Path

import psutil

_KEPT_FREE = 0.1  # Ray kills processes once 95% is in use
_CGROUPS = (  # the folder, and the names of the limit, the use and the page cache that can be dropped
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current", "inactive_file"),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_memory_bytes() -> int:
    """Within a container's limit."""
    machine = psutil.virtual_memory()
    total, free = machine.total, machine.available
    for folder, limit, use, cache in _CGROUPS:
        with suppress(OSError, ValueError, KeyError):  # no limit reads as "max"
            total = min(total, most := int((folder / limit).read_text()))
            figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            free = min(free, most - int((folder / use).read_text()) + int(figures[cache]))
    return int(free - _KEPT_FREE * total)
