"""A fake adb. The phone is the directory $FAKE_PHONE, and its shell is the host's."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PHONE = Path(os.environ["FAKE_PHONE"])
TMP = "/data/local/tmp"
BUILT_INS = r"""
getprop() {
    printf '[ro.%s]: [%s]\n' product.manufacturer Acme product.model 'Phone [b]9' build.version.release 15 \
        soc.model X1 product.cpu.abi arm64-v8a
}
dumpsys() { printf 'Current Battery Service state:\n  level: 80\n  temperature: 291\n'; }
"""


def translate_paths(text):
    return text.replace(TMP, str(PHONE / "tmp"))


def list_devices():
    return (PHONE / "devices").read_text()


def run_shell(script):
    # As on a phone, the command outlives an adb that is killed.
    with tempfile.TemporaryFile("w+") as output:
        command = ["sh", "-c", BUILT_INS + translate_paths(script)]
        status = subprocess.call(command, stdout=output, stderr=output, start_new_session=True)
        output.seek(0)
        print(output.read(), end="")
    return status if list_devices() else 255


def main(*arguments):
    if arguments == ("devices",):
        print(f"* daemon started successfully\nList of devices list_devices\n{list_devices()}")
        return 0
    flag, serial, subcommand, *rest = arguments
    if flag != "-s" or f"{serial}\tdevice" not in list_devices():
        return f"adb: device '{serial}' not found"
    if subcommand == "shell":
        return run_shell(" ".join(rest))
    source, destination = {
        "push": (rest[0], translate_paths(rest[1])),
        "pull": (translate_paths(rest[0]), rest[1]),
    }[subcommand]
    if not os.path.exists(source):
        return f"adb: error: failed to stat remote object '{rest[0]}': No such file or directory"
    shutil.copyfile(source, destination)
    return 0


sys.exit(main(*sys.argv[1:]))
