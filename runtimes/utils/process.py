"""The platform, CPU affinity and allocator settings of this process."""

import ctypes
import os
import platform
import sys

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
SYSTEM_NAMES = {"darwin": "macos", "win32": "windows"}
MACHINE_NAMES = {"aarch64": "arm64", "amd64": "x86_64"}


def get_host_platform() -> str:
    """Return this machine's system and architecture, such as "linux-arm64" or "windows-x86_64"."""
    machine = platform.machine().lower()
    return f"{SYSTEM_NAMES.get(sys.platform, sys.platform)}-{MACHINE_NAMES.get(machine, machine)}"


def count_usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def disable_malloc_trim() -> None:
    """Keep freed memory in the heap. Otherwise glibc maps new pages for each photo or large tensor."""
    if platform.libc_ver()[0] == "glibc":
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 1 << 30)
