"""The `tumamba` command. Each command defers its slow imports until it runs."""

import gc
import signal
import sys
import time

import typer

from ..runtimes.errors import TumambaError, use_cli_flags
from . import bench, demo, doctor, evaluate, explain, export, predict, train

app = typer.Typer(
    help="Train Mamba vision models and export them, verified, to phones and edge devices.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("export")(export.export)
app.command("predict")(predict.predict)
app.command("eval")(evaluate.evaluate)
app.command("bench")(bench.run_bench)
app.command("demo")(demo.run_demo)
app.command("train")(train.train)
app.command("explain")(explain.explain)
app.command("doctor")(doctor.run_doctor)


@app.callback()
def configure_command(context: typer.Context) -> None:
    context.with_resource(use_cli_flags())


def handle_termination_signals() -> list[int]:
    """Make SIGTERM and SIGHUP unwind like Ctrl-C. Returns a list to which received signals are appended."""
    received, debounce_deadline = [], 0.0

    def raise_interrupt(number: int, _frame: object) -> None:
        nonlocal debounce_deadline
        received.append(number)
        # `timeout` and service managers signal twice, and the second must not interrupt the cleanup.
        if time.monotonic() >= debounce_deadline:
            debounce_deadline = time.monotonic() + 1
            raise KeyboardInterrupt

    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores SIGHUP.
            signal.signal(number, raise_interrupt)
    return received


def main() -> None:
    """Run the command line, and print each expected error as one line."""
    gc.set_threshold(50_000)  # Imports and tracing allocate millions of objects, and free few.
    received_signals = handle_termination_signals()
    try:
        status = app(None if sys.argv[1:] else ["--help"], prog_name="tumamba", standalone_mode=False)
        sys.exit(128 + received_signals[0] if received_signals else status)
    except typer.TyperException as error:
        print(f"error: {error.format_message().rstrip('.')}. See --help.", file=sys.stderr)
        sys.exit(error.exit_code)
    except ModuleNotFoundError as error:
        sys.exit(f"error: this command needs {error.name}. In the checkout, run: pip install .")
    except TumambaError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error}. Check the path, its permissions and the free space.")
