"""tumamba bench"""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ...runtimes.errors import TumambaError
from ..demo import LanOption, PortOption


def run_bench(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[BUNDLE]",
            help="A bundle, one artifact or a checkpoint. Default: the bundled tumamba-mobile.",
            show_default=False,
        ),
    ] = None,
    device: Annotated[
        str, typer.Option(metavar="local|browser|adb[:SERIAL]", help="Where to run.")
    ] = "local",
    threads: Annotated[
        str | None, typer.Option(metavar="N,N", help="CPU thread counts. Default: 1, and the cores up to 4.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(min=0.01, help="Timing per row. Default: 0.5 to 2, by the number of rows.")
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="ARCH|BUNDLE",
            help="Time another model, such as lraspp, in alternation and print the ratio.",
        ),
    ] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="Also time this checkpoint in PyTorch, on CUDA if there is a GPU.")
    ] = None,
    sustained: Annotated[
        float,
        typer.Option(min=0, metavar="SECONDS", help="Then run the best file this long, to show throttling."),
    ] = 0,
    profile: Annotated[
        bool, typer.Option("--profile", help="Also time each of the model's modules, on the CPU.")
    ] = False,
    max_ms: Annotated[
        float | None, typer.Option(min=0, help="Fail if the recommended file's p50 is above this.")
    ] = None,
    benchmark_tool: Annotated[
        Path | None,
        typer.Option(envvar="TUMAMBA_BENCHMARK_TOOL", help="LiteRT's benchmark_model for Android."),
    ] = None,
    port: PortOption = 0,
    lan: LanOption = False,
    timeout: Annotated[
        float | None,
        typer.Option(min=0, help="Time limit of one row, in seconds. Default: 1200; adb 120; browser 300."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The device's name in the results.")] = None,
    photos: Annotated[
        list[Path] | None,
        typer.Option(
            help="Embed overlays of these photos in report.html, visible to anyone who has the bundle."
        ),
    ] = None,
    merge: Annotated[
        bool,
        typer.Option("--merge", help="Time nothing. Merge the .json results that follow into one table."),
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON alone on stdout.")] = False,
) -> None:
    """Find which file to ship on a device, its latency there, and whether its output is correct."""
    from ...runtimes.bench import store
    from ...runtimes.bench.artifacts import find_bundle
    from ...runtimes.bench.publish import publish_results
    from ...runtimes.bench.session import BenchmarkOptions, list_failures, run_benchmark
    from .arguments import find_report_photos, parse_thread_counts, resolve_artifacts, split_paths
    from .baselines import find_baselines
    from .devices import open_harness
    from .output import print_note, print_results

    model, result_files = split_paths(paths or [], merge)
    bundle = find_bundle(model) if model else None
    report_photos = find_report_photos(photos, bundle) if photos else []
    # Read now, so that a corrupt bench.json fails before any timing.
    stored = [store.read_bundle_results(bundle)] if bundle else []

    if merge:
        results, failures = store.merge_results(map(store.read_results, result_files)), []
    else:
        if profile and device != "local":
            raise TumambaError("--profile works only with --device local.")
        artifacts = resolve_artifacts(model, checkpoint)
        options = BenchmarkOptions(name, parse_thread_counts(threads), seconds, sustained, profile)
        harness = open_harness(device, artifacts, timeout, benchmark_tool, port, lan)
        finder = partial(find_baselines, baseline) if baseline else None
        results, failures = run_benchmark(harness, artifacts, options, print_note, finder)
    failures += list_failures(results.rows, max_ms)

    displayed = store.merge_results([*stored, results]) if merge else results
    if as_json:
        typer.echo(store.format_json(displayed))
    else:
        print_results(displayed)
    if bundle and results.rows:
        publish_results(bundle, results, report_photos, print_note)
    if failures:
        raise TumambaError(" ".join(failures))
