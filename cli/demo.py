"""tumamba demo"""

import time
from pathlib import Path
from typing import Annotated

import typer

from ..runtimes.errors import TumambaError
from .terminal import print_line

PortOption = Annotated[int, typer.Option(min=0, max=65535, help="The page's TCP port. 0 selects a free one.")]
LanOption = Annotated[
    bool, typer.Option("--lan", help="Serve the page to the local network, over HTTPS, and print a QR code.")
]


def run_demo(
    model: Annotated[
        Path | None,
        typer.Argument(
            metavar="[BUNDLE]",
            help="A bundle or one artifact. Default: the bundled tumamba-mobile.",
            show_default=False,
        ),
    ] = None,
    port: PortOption = 0,
    lan: LanOption = False,
    out: Annotated[Path | None, typer.Option(help="Write the page here as a static site, and exit.")] = None,
) -> None:
    """Try a model on a photo or the camera, in a browser."""
    from ..runtimes.runner import BUNDLED_MODEL
    from ..runtimes.web.demo import collect_demo_files, write_site
    from ..runtimes.web.server import format_instructions, serve_files

    def log(line: str) -> None:
        print_line(line, stderr=True)

    if out and (lan or port):
        raise TumambaError("--out writes the site and does not serve it. Omit --lan and --port.")
    files = collect_demo_files(model or BUNDLED_MODEL, log)
    if out:
        write_site(files, out)
        print_line(f"Wrote {out / 'index.html'}. Serve the directory over HTTPS or on localhost.")
        return
    with serve_files(files, port, lan) as urls:
        log(f"{format_instructions(urls)}\nPress Ctrl-C to stop.")
        while True:
            time.sleep(1)
