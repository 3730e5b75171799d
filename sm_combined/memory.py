"""Refuse work that cannot fit in memory, before any of it is allocated."""

import math
import mmap
import os
import sys
from pathlib import Path

from sm_combined.errors import DataError

# Requests below this pass without asking the system, so that small fits pay nothing.
_NEGLIGIBLE_BYTES = 50e6
_GIGABYTE = 1e9
# A container's limit, under versions 2 and 1 of Linux's control groups.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _leading_integer(path: str) -> int | None:
    """The number that a file of the kernel starts with, if this system has one there."""
    try:
        return int(Path(path).read_text().split()[0])
    except (OSError, ValueError, IndexError):
        return None


def available_memory() -> float:
    """The most bytes that this process could still allocate.

    Returns
    -------
    float
        The least of the physical memory, a container's limit, and what is left of the address
        space that ``ulimit -v`` allows. Other processes' use is ignored, so that the same call
        gets the same answer on a busy machine.
    """
    if sys.platform == "win32":  # Windows itself refuses at once what it cannot provide
        return math.inf
    import resource  # here, because Windows has no such module

    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    limits += [limit for path in _CONTAINER_LIMITS if (limit := _leading_integer(path))]
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        pages_in_use = _leading_integer("/proc/self/statm") or 0
        limits.append(address_space - pages_in_use * mmap.PAGESIZE)
    return max(min(limits), 0)


def require_memory(n_bytes: float, what: str, remedy: str) -> None:
    """Refuse work that needs more memory than this process can have.

    Parameters
    ----------
    n_bytes : float
        The peak that the work will add to what is already allocated.
    what : str
        The subject of the message, such as "A genomic matrix of 40,000 individuals".
    remedy : str
        A full sentence that says what to do instead.

    Raises
    ------
    DataError
        If the memory is not there.
    """
    if n_bytes < _NEGLIGIBLE_BYTES:
        return
    available = available_memory()
    if n_bytes > available:
        raise DataError(
            f"{what} needs about {n_bytes / _GIGABYTE:,.1f} GB of memory, and this process can "
            f"have {available / _GIGABYTE:,.1f} GB. {remedy}"
        )
