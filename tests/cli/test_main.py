import signal
import subprocess
import sys

import pytest

from tumamba.runtimes.errors import format_parameter, use_cli_flags

SCRIPT = """
import time
from tumamba.cli import app, main
from tumamba.runtimes.errors import format_parameter

@app.command("wait")
def wait():
    try:
        print(format_parameter("max_drop"), flush=True)
        for _ in range(400):  # Python misses a signal that arrives just before one long sleep.
            time.sleep(0.05)
    finally:
        print("cleanup")

main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot deliver these signals to a process")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_unwinds_command(number):
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT, "wait"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # Background jobs inherit SIG_IGN.
    ) as process:
        first_line = process.stdout.readline()
        process.send_signal(number)
        assert (first_line, *process.communicate()) == ("--max-drop\n", "cleanup\n", "")
    assert process.returncode == 128 + number


@pytest.mark.parametrize(
    ("arguments", "flag", "python_text", "cli_text"),
    [
        (["out"], None, "`out`", "--out"),
        (["max_drop", 0], None, "`max_drop=0`", "--max-drop 0"),
        (["overwrite", True], None, "`overwrite=True`", "--overwrite"),
        (["targets", ["onnx", "litert"]], "--to", "`targets=['onnx', 'litert']`", "--to onnx,litert"),
    ],
)
def test_format_parameter(arguments, flag, python_text, cli_text):
    with use_cli_flags():
        assert format_parameter(*arguments, flag=flag) == cli_text
    assert format_parameter(*arguments, flag=flag) == python_text
