"""Export from end to end: capture, lower, write, verify, commit."""

import logging
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from msgspec import structs
from torch import Tensor, nn

from .. import __version__
from ..runtimes.bench.report.render import write_report
from ..runtimes.bundle.manifest import Artifact, Manifest, ModelInfo, Precision
from ..runtimes.errors import MissingExtraError, TumambaError
from ..runtimes.runner import TARGETS, Target
from .graph.capture import (
    Exportable,
    capture_graph,
    compute_graph_digest,
    translate_model_errors,
    use_cpu_eval_mode,
)
from .graph.dynamic_axes import DynamicCapture, capture_dynamic_graph
from .graph.loops import describe_unrolled_loops
from .graph.nodes import get_source_location
from .graph.passes import run_graph_passes
from .graph.state import check_stateless
from .graph.variable_outputs import find_variable_size_source, list_variable_axes
from .precision.layers import check_keep_float
from .precision.search import write_verified_artifact
from .request import (
    convert_example_inputs,
    describe_tensor,
    list_installed_targets,
    select_writer_classes,
    validate_precisions,
)
from .staging import open_staging
from .targets.base import Arrays, Writer
from .tasks.options import TaskOptions, create_normalization, create_task, validate_model
from .verification.bisection import explain_failure
from .verification.device_check import CheckTensors
from .verification.verifier import ArtifactGate, Verifier

__all__ = ["ExportError", "ExportWarning", "export_model", "list_installed_targets"]

log = logging.getLogger(__name__)


class ExportWarning(UserWarning):
    """The model exports correctly, but its artifacts will be slow."""


class ExportError(TumambaError):
    """Some artifacts failed.

    Args:
        failures: The cause for each file name.
        manifest: The bundle with the other artifacts, if any were written.
    """

    def __init__(self, failures: dict[str, str], manifest: Manifest | None) -> None:
        super().__init__("\n".join(f"{file} was not written. {cause}" for file, cause in failures.items()))
        self.failures, self.manifest = failures, manifest


def export_model(
    module: nn.Module,
    example_inputs: Tensor | Sequence[Tensor],
    out: str | Path,
    targets: Sequence[str] | None = None,
    precisions: Sequence[str] = ("fp32",),
    data: str | Path | None = None,
    *,
    lowering: str | None = None,
    task: str | None = None,
    labels: Sequence[str] | str | Path | None = None,
    fit: str | None = None,
    crop_fraction: float | None = None,
    interpolation: str | None = None,
    pixel_range: Sequence[float] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    forward_kwargs: Mapping[str, Any] | None = None,
    deterministic: bool = False,
    dynamic_axes: Sequence[int] | None = None,
    max_drop: float | None = None,
    keep_float: Sequence[str] = (),
    overwrite: bool = False,
    weights_given: bool | None = None,
    progress: Callable[[str], object] = log.info,
) -> Manifest:
    """Write a bundle with one verified artifact for each target and precision, and its report.

    Args:
        module: The model. Its mode, device and dtype are left unchanged.
        example_inputs: One tensor for each input, which fixes its shape and dtype. Integer inputs are
            verified within the range of their example.
        out: The bundle directory. Artifacts of the same model stay in it.
        targets: Target names. The default is every installed target.
        precisions: Any of "fp32", "fp16" and "int8".
        data: A directory of photos or NumPy files to calibrate and verify on. int8 requires it.
        lowering: The lowering of every scan, instead of each target's rule.
        task: "classification", "segmentation" or "restoration". The default is plain tensors.
        labels: The class names in index order, or a file that lists them.
        fit: How a photo gets the input's size: "stretch" (the default), "crop" or "letterbox".
        crop_fraction: For fit="crop", the fraction of the shorter side that is kept. The default is 1.
        interpolation: The resize filter: "area" (the default), "bilinear" or "bicubic".
        pixel_range: The values of black and white in the first input, before `mean` and `std`. Those imply
            (0, 1) if all are at most 1, and otherwise (0, 255).
        mean: Subtracted from each channel of the first input, in the graph.
        std: Then divides each channel.
        forward_kwargs: Constant keyword arguments of the model's `forward`.
        deterministic: Whether to replace sampling in eval mode by its noise-free result.
        dynamic_axes: Axes of the first input that may have any size. ONNX only.
        max_drop: The allowed loss on the task's metric, if `data` has ground truth.
        keep_float: Names or glob patterns of modules that int8 and fp16 leave in float.
        overwrite: Whether to remove another model's artifacts from `out`.
        weights_given: False marks the bundle as having untrained weights.
        progress: Called with a line of text at each step.

    Returns:
        The bundle's manifest.

    Raises:
        ExportError: Some artifacts failed. The others were still written.
        TumambaError: An argument is invalid or the model cannot be captured. Nothing was written.
    """
    writer_classes = select_writer_classes(targets, lowering, is_dynamic=bool(dynamic_axes))
    validate_precisions(precisions, has_data=data is not None)
    inputs, input_specs = convert_example_inputs(example_inputs)
    example = [tensor.numpy() for tensor in inputs]
    keep_float = [keep_float] if isinstance(keep_float, str) else keep_float
    options = TaskOptions(task, labels, fit, crop_fraction, interpolation, pixel_range, mean, std)
    validate_model(module, input_specs, options)
    normalization = create_normalization(options, input_specs[0])
    planned: dict[str, tuple[Target, Precision]] = {
        f"model.{precision}{TARGETS[name].suffix}": (TARGETS[name], cast(Precision, precision))
        for name in writer_classes
        for precision in precisions
    }

    with open_staging(Path(out)) as staging, use_cpu_eval_mode(module) as model:
        staging.require_replaceable(planned)
        progress("Capturing the model")
        exportable = Exportable(
            model, normalization, inputs[0].dim(), forward_kwargs, deterministic, integer_outputs=True
        ).eval()
        outputs = check_stateless(exportable, inputs)

        def run_reference(*arrays: np.ndarray) -> Arrays:
            with translate_model_errors(model, "run the model"):
                return [output.numpy() for output in exportable(*map(torch.from_numpy, arrays))]

        tensor_info = ModelInfo(
            name=type(model).__name__,
            task="tensors",
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            inputs=input_specs,
            outputs=[describe_tensor(name, output) for name, output in outputs.items()],
            normalization=normalization,
        )
        export_task = create_task(model, tensor_info, options, max_drop)
        task_data = None if data is None else export_task.load_data(Path(data))
        if dynamic_axes:
            dynamic = capture_dynamic_graph(exportable, inputs, dynamic_axes)
            graph, check_shapes = run_graph_passes(dynamic.graph), dynamic.check_shapes
            export_task.info = _set_dynamic_axes(export_task.info, dynamic)
        else:
            graph, check_shapes = run_graph_passes(capture_graph(exportable, inputs)), []
        if any(variable_axes := list_variable_axes(graph)):
            check_outputs = CheckTensors(export_task, run_reference, example, None).outputs
            export_task.info, tensor_info = (
                _set_variable_axes(info, variable_axes, check_outputs)
                for info in (export_task.info, tensor_info)
            )
        export_task.validate_graph(graph)
        for message in describe_unrolled_loops(graph):
            warnings.warn(message, ExportWarning, stacklevel=2)
        digest = compute_graph_digest(graph, tensor_info)
        check_keep_float(graph, keep_float)
        removed = staging.plan_update(export_task.info, digest, run_reference, overwrite)

        check_tensors = CheckTensors(export_task, run_reference, example, staging.read_kept_check())
        check = check_tensors.write(staging.directory)
        staging.require_replaceable(check.inputs + check.outputs + check.scales)
        verifier = Verifier(
            export_task, run_reference, graph, example, check_tensors, task_data, check_shapes
        )

        writers = {name: cls(graph, export_task.info, lowering) for name, cls in writer_classes.items()}
        artifacts, failures, manifest = [], {}, None
        for file_name, (target, precision) in planned.items():
            progress(f"Writing and verifying {file_name}")
            path = staging.directory / file_name
            try:
                writer = writers[target.name]
                artifacts.append(
                    _write_artifact(writer, target, path, precision, verifier, keep_float, progress)
                )
            except TumambaError as error:
                failures[file_name] = str(error)
        for target_name in dict.fromkeys(artifact.target for artifact in artifacts):
            for name, source in writers[target_name].get_support_directories().items():
                if not staging.add_support_directory(name, source):
                    progress(f"Keeping {Path(out, name)}, which export did not write or which was edited")
        if artifacts:
            manifest = Manifest(
                **structs.asdict(export_task.info),
                tumamba_version=__version__,
                source_sha256=digest,
                check=check,
                artifacts=artifacts,
                miou=verifier.reference_miou,
                forward_kwargs={name: repr(value) for name, value in (forward_kwargs or {}).items()},
                deterministic=deterministic,
                weights_given=weights_given,
            )
            manifest = staging.commit(manifest)
            if removed:
                progress(f"Removed the previous model: {removed}")
            write_report(Path(out))
    if failures or manifest is None:
        raise ExportError(failures, manifest)
    return manifest


def _write_artifact(
    writer: Writer,
    target: Target,
    path: Path,
    precision: Precision,
    verifier: Verifier,
    keep_float: Sequence[str],
    progress: Callable[[str], object],
) -> Artifact:
    """Write a verified artifact to `path`, or raise TumambaError and leave nothing there."""
    if not writer.can_write():
        if not target.is_exportable:
            raise TumambaError(
                f"The {target.name} converter has no build for this platform. Use x86-64 Linux or an Apple "
                "silicon Mac."
            )
        raise MissingExtraError(f"Exporting to {target.name}", target.extra or target.name)
    if not writer.supports_variable_outputs and (source := find_variable_size_source(writer.graph)):
        raise TumambaError(
            f"The shape of an output depends on tensor values, through {source.target} in "
            f"{get_source_location(source)}. Export to onnx, or return a fixed-size result, such as a mask."
        )
    try:
        scans = verifier.scan_probe.verify(writer, target, precision)
        gate = ArtifactGate(verifier, writer, target, precision, scans)
        artifact, report = write_verified_artifact(
            writer, path, precision, verifier.calibration_inputs, gate, keep_float, progress
        )
        if report:
            artifact.float_layers = report.float_layers
            artifact.low_precision_share = report.low_precision_share
        artifact.verification.notes += writer.compile_artifact(path)
        return artifact
    except OSError:
        raise  # A full disk aborts the whole export, which preserves the previous bundle.
    except Exception as error:
        log.debug("%s failed", path.name, exc_info=True)
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        raise TumambaError(explain_failure(error, writer, target, precision)) from error


def _set_dynamic_axes(info: ModelInfo, dynamic: DynamicCapture) -> ModelInfo:
    inputs, outputs = (
        [structs.replace(spec, dynamic_axes=axes) for spec, axes in zip(specs, axes_by_tensor, strict=True)]
        for specs, axes_by_tensor in ((info.inputs, dynamic.input_axes), (info.outputs, dynamic.output_axes))
    )
    return structs.replace(info, inputs=inputs, outputs=outputs)


def _set_variable_axes(info: ModelInfo, variable_axes: list[list[int]], check_outputs: Arrays) -> ModelInfo:
    """Each output takes its shape for the check input, since the bundle's check files are read by it."""
    outputs = [
        structs.replace(spec, shape=output.shape, dynamic_axes=sorted({*spec.dynamic_axes, *axes}))
        for spec, axes, output in zip(info.outputs, variable_axes, check_outputs, strict=True)
    ]
    return structs.replace(info, outputs=outputs)
