"""`tumamba export`."""

import json
import logging
import math
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, cast

from typer import Argument, Option

from ..runtimes.errors import TumambaError, format_install_command
from ..runtimes.utils.streams import suppress_output

if TYPE_CHECKING:
    from torch import nn

    from ..runtimes.bundle.manifest import Artifact, Manifest

Item = TypeVar("Item")

SAMPLE_DESCRIPTIONS = {
    True: "held-out samples",
    None: "samples not used for calibration",
    False: "samples that were used for training or calibration",
}


def export(
    model: Annotated[
        str | None, Argument(help="A checkpoint, or FILE.py:FACTORY. Default: the bundled tumamba-mobile.")
    ] = None,
    to: Annotated[str | None, Option(help="Of onnx,litert,coreml,tensorrt. Default: all installed.")] = None,
    precision: Annotated[str, Option(help="Of fp32,fp16,int8.")] = "fp32",
    data: Annotated[Path | None, Option(help="Photos or .npy inputs to calibrate and verify on.")] = None,
    out: Annotated[Path, Option(help="The bundle directory.")] = Path("bundle"),
    overwrite: Annotated[bool, Option("--overwrite", help="Replace another model's files in --out.")] = False,
    max_drop: Annotated[
        float | None, Option(help="The score that a file may lose. Default: 1; for tongues and PSNR, 0.3.")
    ] = None,
    keep_float: Annotated[
        list[str] | None, Option(help="A module name or glob that int8 and fp16 leave in float; repeatable.")
    ] = None,
    lowering: Annotated[
        str | None, Option(help="Force every scan's form: chunked; scan (ONNX); segmented or fused (LiteRT).")
    ] = None,
    input_shape: Annotated[list[str] | None, Option(help="Such as 1,3,256,256; once for each input.")] = None,
    input_dtype: Annotated[
        list[str] | None, Option(help="float32 (default) or int64; once for each input.")
    ] = None,
    forward_kwargs: Annotated[str | None, Option(help="Constant arguments of forward, as JSON.")] = None,
    dynamic_axes: Annotated[str | None, Option(help="Input axes of any size, such as 0,2,3 (ONNX).")] = None,
    deterministic: Annotated[
        bool, Option("--deterministic", help="Replace sampling in eval mode by its noise-free result.")
    ] = False,
    kwargs: Annotated[str | None, Option(help="FACTORY's arguments, as a JSON object.")] = None,
    weights: Annotated[Path | None, Option(help="FACTORY's weights.")] = None,
    task: Annotated[
        str | None, Option(help="classification, segmentation or restoration. Enables predict and eval.")
    ] = None,
    labels: Annotated[Path | None, Option(help="A file of class names: one a line, JSON or YAML.")] = None,
    fit: Annotated[
        str | None, Option(help="How a photo gets the input's size: stretch (default), crop or letterbox.")
    ] = None,
    crop_fraction: Annotated[float | None, Option(help="For --fit crop, such as 0.875. Default: 1.")] = None,
    interpolation: Annotated[
        str | None, Option(help="Resize by area (default), bilinear or bicubic.")
    ] = None,
    pixel_range: Annotated[
        str | None, Option(help="Black and white in the input, before --mean and --std: 0,1 or 0,255.")
    ] = None,
    mean: Annotated[str | None, Option(help="Subtract this from each channel, in the graph.")] = None,
    std: Annotated[str | None, Option(help="Then divide each channel by this.")] = None,
    verbose: Annotated[bool, Option("--verbose", help="Show the converters' own output.")] = False,
) -> None:
    """Write a bundle of verified files for phones and edge devices."""
    shapes = [_parse_list(shape, "--input-shape", _parse_size) for shape in input_shape or []]
    source = model if model and ".py:" in model else None
    if source and not shapes:
        raise TumambaError(f"{source} needs its input's shape, such as --input-shape 1,3,256,256.")
    if not source and (kwargs or weights or (model or "").endswith(".py")):
        raise TumambaError("Name the model's class or function as FILE.py:FACTORY.")
    if input_dtype and (len(input_dtype) != max(1, len(shapes)) or set(input_dtype) - {"float32", "int64"}):
        raise TumambaError("--input-dtype takes float32 or int64, once for each --input-shape.")
    factory_kwargs = _parse_json_object(kwargs or "{}", "--kwargs")
    options: dict[str, Any] = {
        "targets": to and _parse_list(to, "--to", str.lower),
        "precisions": _parse_list(precision, "--precision", str.lower),
        "data": data,
        "overwrite": overwrite,
        "forward_kwargs": _parse_json_object(forward_kwargs or "{}", "--forward-kwargs"),
        "deterministic": deterministic,
        "dynamic_axes": dynamic_axes and _parse_list(dynamic_axes, "--dynamic-axes", int),
        "max_drop": max_drop,
        "keep_float": keep_float or (),
        "lowering": lowering,
        "task": task,
        "labels": labels,
        "fit": fit,
        "crop_fraction": crop_fraction,
        "interpolation": interpolation,
        "pixel_range": pixel_range and _parse_list(pixel_range, "--pixel-range", float),
        "mean": mean and _parse_list(mean, "--mean", float),
        "std": std and _parse_list(std, "--std", float),
        "weights_given": not source or weights is not None,
    }
    if verbose:
        logging.basicConfig()
        logging.getLogger("tumamba").setLevel(logging.DEBUG)

    with nullcontext(sys.stderr) if verbose else suppress_output() as stream:
        import torch

        from ..export import ExportError, export_model
        from ..models.checkpoint import BUNDLED_CHECKPOINT, load_checkpoint

        def print_progress(line: str) -> None:
            print(line, file=stream, flush=True)

        torch.manual_seed(0)
        if source:
            module = _load_source(source, factory_kwargs, weights, print_progress)
        else:
            module = load_checkpoint(Path(model) if model else BUNDLED_CHECKPOINT)
            shapes = shapes or [[1, 3, module.config.size, module.config.size]]
        # 0 and 1 are the only indices that every vocabulary has.
        inputs = [
            torch.randn(shape) if dtype == "float32" else torch.arange(math.prod(shape)).reshape(shape) % 2
            for shape, dtype in zip(shapes, input_dtype or ["float32"] * len(shapes), strict=True)
        ]
        failure = None
        try:
            with _print_export_warnings(print_progress):
                manifest = export_model(module, inputs, out, progress=print_progress, **options)
        except ExportError as error:
            manifest, failure = error.manifest, error
    if manifest:
        _print_summary(manifest, out, list_missing_targets=not (to or dynamic_axes))
    if failure:
        raise failure


@contextmanager
def _print_export_warnings(print_progress: Callable[[str], None]) -> Iterator[None]:
    """Show each ExportWarning at once, although the converters' output is suppressed."""
    from ..export import ExportWarning

    show_default = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *details: Any) -> None:
        if category is ExportWarning:
            print_progress(f"WARNING: {message}")
        else:
            show_default(message, category, *details)

    with warnings.catch_warnings():
        warnings.showwarning = cast(Any, show_warning)
        warnings.simplefilter("always", ExportWarning)
        yield


def _load_source(
    source: str, factory_kwargs: dict[str, Any], weights: Path | None, print_progress: Callable[[str], None]
) -> "nn.Module":
    from ..export.loading.source import load_module
    from ..scan.standins import mamba_standins

    with mamba_standins(), warnings.catch_warnings(record=True) as caught:
        module = load_module(source, factory_kwargs, weights)
    for warning in caught:
        if warning.category is UserWarning:
            print_progress(f"note: {warning.message}")
    if not weights:
        print_progress("WARNING: no --weights were given, so the files hold the code's initial weights.")
    return module


def _print_summary(manifest: "Manifest", bundle: Path, list_missing_targets: bool) -> None:
    from ..export.request import list_installed_targets
    from ..runtimes.runner import TARGETS

    print(f"\n{manifest.name}, {manifest.parameters / 1e6:.2f} M parameters, in {bundle}")
    print(f"{'file':22}{'size':>10}{'error':>9}{'latency':>11}  checked")
    for artifact in manifest.artifacts:
        latency = f"{artifact.latency['p50_ms']:.1f} ms" if artifact.latency else "-"
        verification = artifact.verification
        print(
            f"{artifact.file:22}{artifact.size_bytes / 1e6:7.1f} MB{verification.error:9.1e}{latency:>11}"
            f"  {verification.method} ({verification.runtime})"
        )
        for line in _describe_artifact(artifact):
            print(f"  {line}")
    if list_missing_targets:
        installed = list_installed_targets()
        if missing := [x for x in TARGETS.values() if x.is_exportable and x.name not in installed]:
            command = format_install_command(*(target.extra or target.name for target in missing))
            print(f"\nNot installed: {', '.join(target.name for target in missing)}. Add any with: {command}")
    directory = shlex.quote(str(bundle))
    predict_command = f"tumamba predict PHOTO --model {directory} --out results"
    print(f"\nNext: {f'tumamba bench {directory}' if manifest.task == 'tensors' else predict_command}")


def _describe_artifact(artifact: "Artifact") -> list[str]:
    lines = []
    if score := artifact.score:
        reference = "with PyTorch" if score.reference is None else f"(PyTorch: {score.reference:.2f})"
        samples = SAMPLE_DESCRIPTIONS[score.held_out]
        lines.append(f"{score.value:.2f} {score.metric} {reference} on {score.sample_count} {samples}")
    if artifact.low_precision_share is not None:
        layers = f"; in higher precision: {', '.join(artifact.float_layers)}" if artifact.float_layers else ""
        lines.append(f"{artifact.low_precision_share:.0%} of multiply-adds in {artifact.precision}{layers}")
    if artifact.gpu_unsupported_ops:
        lines.append(f"Not supported on a phone's GPU: {'; '.join(artifact.gpu_unsupported_ops)}")
    return lines


def _parse_list(text: str, flag: str, parse: Callable[[str], Item]) -> list[Item]:
    try:
        return [parse(part.strip()) for part in text.strip("()[] ").split(",")]
    except ValueError as error:
        raise TumambaError(f"Invalid {flag} {text!r} ({error}). Separate its values by commas.") from error


def _parse_size(text: str) -> int:
    if int(text) < 1:
        raise ValueError("each size must be positive")
    return int(text)


def _parse_json_object(text: str, flag: str) -> dict[str, Any]:
    try:
        return dict(**json.loads(text))
    except (ValueError, TypeError) as error:
        raise TumambaError(f"""{flag} takes a JSON object such as '{{"depth": 2}}' ({error}).""") from error
