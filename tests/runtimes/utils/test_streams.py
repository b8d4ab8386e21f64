import subprocess
import sys

# Like a Windows console, these streams cannot write once their descriptor refers to another file.
CONSOLE_SCRIPT = """
import io, logging, os, sys
from tumamba.runtimes.utils.streams import suppress_output

class ConsoleIO(io.FileIO):
    def write(self, data):
        if not os.path.samestat(os.fstat(self.fileno()), self.console):
            raise OSError(22, "Incorrect function")
        return super().write(data)

for descriptor, name in enumerate(["stdout", "stderr"], 1):
    raw = ConsoleIO(descriptor, "w", closefd=False)
    raw.console = os.fstat(descriptor)
    setattr(sys, name, io.TextIOWrapper(io.BufferedWriter(raw), line_buffering=True))
logging.basicConfig(format="%(message)s")
with suppress_output() as original_stderr:
    print("hidden")
    with suppress_output():
        logging.warning("hidden")
    logging.warning("hidden")
    os.write(2, b"hidden")
    print("progress", file=original_stderr)
print("result")
logging.warning("warning")
"""


def test_suppress_output_on_windows_console():
    process = subprocess.run([sys.executable, "-c", CONSOLE_SCRIPT], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "result\n", "progress\nwarning\n")
