"""Access to an Android phone through the adb command."""

import os
import shutil
import subprocess
from pathlib import Path

from ..errors import TumambaError, format_parameter
from .cases import DeviceLostError

COMMAND_TIMEOUT_S = 120.0
STATE_HINTS = {
    "unauthorized": "is unauthorised. Unlock it and accept the USB debugging prompt",
    "no permissions": "gives this user no USB permission. Add a udev rule for it and plug it in again",
    "offline": "is offline. Plug it in again",
}


class AdbTimeoutError(TumambaError):
    """An adb command exceeded its time limit."""


class Phone:
    """A connected phone. `serial` defaults to $ANDROID_SERIAL, and then to the only phone."""

    def __init__(self, serial: str | None = None) -> None:
        adb = shutil.which("adb")
        if adb is None:
            raise TumambaError(
                "adb is not on PATH. Install Android's platform-tools (Debian: apt install adb)."
            )
        self._adb = adb
        self.serial = _select_serial(self._list_devices(), serial or os.environ.get("ANDROID_SERIAL"))

    def run_shell(
        self, script: str, timeout_s: float = COMMAND_TIMEOUT_S
    ) -> subprocess.CompletedProcess[str]:
        """Run a script in the phone's shell. Before Android 7 the exit status is always 0."""
        return self._run_on_phone("shell", script, timeout_s=timeout_s)

    def push_file(self, source: Path, destination: str) -> None:
        process = self._run_on_phone("push", str(source.absolute()), destination)
        if process.returncode:
            raise TumambaError(
                f"Cannot push {source.name} ({get_last_line(process.stdout)}). Free space on the phone."
            )

    def pull_file(self, source: str, destination: Path) -> bool:
        """Copy a file from the phone. Returns False if it does not exist."""
        return self._run_on_phone("pull", source, str(destination)).returncode == 0

    def require_connected(self) -> None:
        if self._list_devices().get(self.serial) != "device":
            raise DeviceLostError("The phone was disconnected during the run. Plug it in and run this again.")

    def _run_on_phone(
        self, *arguments: str, timeout_s: float = COMMAND_TIMEOUT_S
    ) -> subprocess.CompletedProcess[str]:
        process = self._run_adb("-s", self.serial, *arguments, timeout_s=timeout_s)
        if process.returncode:
            self.require_connected()
        return process

    def _list_devices(self) -> dict[str, str]:
        process = self._run_adb("devices", timeout_s=COMMAND_TIMEOUT_S)
        if process.returncode:
            raise TumambaError(
                f"`adb devices` failed ({get_last_line(process.stdout)}). Run `adb kill-server` and retry."
            )
        return dict(line.split("\t", 1) for line in process.stdout.splitlines() if "\t" in line)

    def _run_adb(self, *arguments: str, timeout_s: float) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [self._adb, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                timeout=timeout_s,
            )
        except subprocess.TimeoutExpired:
            raise AdbTimeoutError(
                f"adb timed out after {timeout_s:.0f} s. Plug the phone in again."
            ) from None


def get_last_line(output: str) -> str:
    """Return the last line of a command's output, for an error message."""
    return output.strip().rpartition("\n")[2] or "no message"


def _select_serial(devices: dict[str, str], requested: str | None) -> str:
    if not devices:
        raise TumambaError(
            "No phone is connected. Plug one in and turn on USB debugging in its developer options."
        )
    if requested and requested not in devices:
        raise TumambaError(f"Phone {requested} is not connected. Choose from {', '.join(devices)}.")
    if not requested and len(devices) > 1:
        choices = " or ".join(format_parameter("device", f"adb:{serial}") for serial in devices)
        raise TumambaError(f"More than one phone is connected. Select one with {choices}.")
    serial = requested or next(iter(devices))
    if (state := devices[serial]) != "device":
        hint = next((hint for prefix, hint in STATE_HINTS.items() if state.startswith(prefix)), None)
        raise TumambaError(
            f"Phone {serial} {hint or f'is in the state {state!r}. Wait until Android has started'}."
        )
    return serial
