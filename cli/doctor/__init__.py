"""tumamba doctor"""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from ... import __version__


def run_doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON alone on stdout.")] = False,
) -> None:
    """List what this machine can export, run and time, and how to install the rest."""
    from msgspec import to_builtins

    from ...runtimes.bench.machine import describe_machine
    from ..bench.output import create_console, describe_device
    from .capabilities import find_capabilities

    device = describe_machine()
    capabilities = find_capabilities(has_gpu="GPU" in device.details)
    if as_json:
        entries = [asdict(capability) for capability in capabilities]
        report = {
            "format_version": 1,
            "tumamba": __version__,
            "device": to_builtins(device),
            "capabilities": entries,
        }
        typer.echo(json.dumps(report, indent=1))
        return
    console, width = create_console(), max(len(capability.name) for capability in capabilities)
    console.print(f"tumamba {__version__} on {describe_device(device)}\n")
    for capability in capabilities:
        console.print(
            "yes" if capability.works else "no ", style="green" if capability.works else "yellow", end=" "
        )
        # Not wrapped, so that a command can be copied as one line.
        console.print(f" {capability.name:<{width}}  {capability.detail}", soft_wrap=True)
    console.print("\nRun the pip commands in the checkout.")
