"""Describe this machine's hardware and clock settings, without changing them."""

import hashlib
import platform
import re
import subprocess
from pathlib import Path

from ..utils.process import count_usable_cores
from .results import Device

GPU_FIELDS = {
    "GPU": "name",
    "GPU driver": "driver_version",
    "GPU power limit": "power.limit",
    "GPU clock": "clocks.sm",
    "GPU top clock": "clocks.max.sm",
    "GPU memory clock": "clocks.mem",
}


def format_device_name(model: str, identity: str) -> str:
    """Name a device by `model` and a short hash of `identity`, a serial or host name that stays private."""
    return f"{model} #{hashlib.sha256(identity.encode()).hexdigest()[:4]}"


def describe_machine(root: Path = Path("/")) -> Device:
    """Describe the machine whose /proc, /sys and /etc are under `root`."""
    cpu_match = re.search(r"^model name\s*: (.+)", _read_text(root / "proc/cpuinfo"), re.MULTILINE)
    cpu = (
        cpu_match[1]
        if cpu_match
        else _run_command("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()
    )
    board = _read_text(root / "proc/device-tree/model")
    details = (
        {"Python": platform.python_version()} | _query_nvidia_gpu() | _query_jetson(root) | _read_clocks(root)
    )
    return Device(
        name=format_device_name(board or cpu, platform.node()),
        os=platform.platform(),
        cpu=cpu,
        cores=count_usable_cores(),
        details={key: value for key, value in details.items() if value and "N/A" not in value},
    )


def _query_nvidia_gpu() -> dict[str, str]:
    output = _run_command(
        "nvidia-smi", f"--query-gpu={','.join(GPU_FIELDS.values())}", "--format=csv,noheader"
    )
    return dict(zip(GPU_FIELDS, output.partition("\n")[0].split(", "), strict=False))


def _query_jetson(root: Path) -> dict[str, str]:
    release = _read_text(root / "etc/nv_tegra_release")
    if not release:
        return {}
    mode = re.search(r"Power Mode: (.+)", _run_command("nvpmodel", "-q"))
    return {
        "Jetson Linux": release.removeprefix("# ").partition(", GCID")[0],
        "power mode": mode[1] if mode else "unknown",
    }


def _read_clocks(root: Path) -> dict[str, str]:
    """Equal lowest and highest clocks mean that they are pinned, as jetson_clocks does."""
    clocks = {}
    for policy in sorted(root.glob("sys/devices/system/cpu/cpufreq/policy*"))[:1]:
        clocks["CPU clock"] = _format_clock(policy, "scaling_", 1e3)
    for gpu in root.glob("sys/class/devfreq/*.gpu"):
        clocks["GPU clock"] = _format_clock(gpu, "", 1e6)
    return clocks


def _format_clock(directory: Path, prefix: str, units_per_mhz: float) -> str:
    values = [_read_text(directory / f"{prefix}{name}_freq") for name in ("cur", "min", "max")]
    if not all(value.isdigit() for value in values):
        return ""
    current, lowest, highest = (round(int(value) / units_per_mhz) for value in values)
    return f"{current} MHz ({lowest}-{highest}, {_read_text(directory / f'{prefix}governor')})"


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip("\0 \n")
    except OSError:
        return ""


def _run_command(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""
