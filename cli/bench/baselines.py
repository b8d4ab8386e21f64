"""Find or export the model that `tumamba bench --baseline` compares with."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ... import __version__
from ...runtimes.bench.artifacts import BenchmarkArtifact, find_artifacts
from ...runtimes.bench.results import TORCH_RUNTIME
from ...runtimes.bundle.manifest import MANIFEST_NAME, read_manifest
from ...runtimes.errors import TumambaError
from ...runtimes.utils.files import get_cache_directory
from ...runtimes.utils.streams import suppress_output
from .output import print_note


def find_baselines(baseline: str, artifacts: Sequence[BenchmarkArtifact]) -> list[BenchmarkArtifact]:
    """Resolve `--baseline`.

    Args:
        baseline: A bundle, an artifact, or an architecture to export at the artifacts' input size.
        artifacts: The files that will be timed.

    Returns:
        The baseline's files.
    """
    artifacts = [artifact for artifact in artifacts if artifact.runtime != TORCH_RUNTIME]
    if not artifacts:
        raise TumambaError("--baseline compares exported files. Run `tumamba export` and pass its bundle.")
    path = Path(baseline)
    # A training run's directory is often named after its architecture.
    is_path = path.is_file() or (path / MANIFEST_NAME).is_file() or len(path.parts) > 1
    baselines = find_artifacts(path if is_path else _get_cached_bundle(baseline, artifacts))
    for artifact in baselines:
        artifact.verify_digest()
    formats = set(map(_get_format, baselines))
    if unmatched := {artifact.path.name for artifact in artifacts if _get_format(artifact) not in formats}:
        message = f"{baseline} has no file of the format and precision of {', '.join(sorted(unmatched))}"
        if len(unmatched) == len({artifact.path for artifact in artifacts}):
            raise TumambaError(f"{message}. Export it with the same --to and --precision.")
        print_note(f"{message}, so those get no ratio.")
    return baselines


def _get_format(artifact: BenchmarkArtifact) -> tuple[str, str]:
    return artifact.runtime, artifact.precision or "fp32"


def _get_cached_bundle(arch: str, artifacts: Sequence[BenchmarkArtifact]) -> Path:
    shape = artifacts[0].read_info().inputs[0].shape
    if len(shape) != 4 or shape != (1, 3, shape[-1], shape[-1]):
        raise TumambaError(f"{arch} takes one square RGB image, not {shape}. Pass a bundle to --baseline.")
    # int8 needs trained weights and calibration photos.
    formats = {
        (target, precision) for target, precision in map(_get_format, artifacts) if precision != "int8"
    }
    if not formats:
        raise TumambaError(f"An int8 {arch} needs training. Train and export one, and pass it to --baseline.")
    size = shape[-1]
    targets, precisions = (sorted(set(names)) for names in zip(*formats, strict=True))
    bundle = get_cache_directory() / __version__ / "-".join([arch, str(size), *targets, *precisions])
    cached = read_manifest(bundle).artifacts if (bundle / MANIFEST_NAME).is_file() else []
    # An incomplete bundle is exported again, so that the reason for a missing file is always printed.
    if not formats <= {(artifact.target, artifact.precision) for artifact in cached}:
        if find_spec("torch") is None:
            raise TumambaError(
                f"Exporting {arch} needs PyTorch. Run this command once where it is installed, "
                "copy the baseline bundle that it prints, and pass that directory to --baseline."
            )
        print_note(f"Exporting an untrained {arch} at {size} px, once")
        with suppress_output():
            failure = _export_untrained(arch, size, bundle, targets, precisions)
        if failure:
            print_note(f"Exporting {arch} failed in part: {failure}")
    print_note(f"The baseline bundle, for devices without PyTorch: {bundle}")
    return bundle


def _export_untrained(arch: str, size: int, bundle: Path, targets: list[str], precisions: list[str]) -> str:
    """Export a seeded model. Returns the error message if only some files were written."""
    import torch

    from ...export import ExportError, export_model
    from ...models import build
    from ...models.presets import get_preset

    torch.manual_seed(0)
    net, image = build(replace(get_preset(arch), size=size)).eval(), torch.rand(1, 3, size, size) * 255
    _normalize_activations(net, image)
    try:
        export_model(net, image, bundle, targets=targets, precisions=precisions, overwrite=True)
    except ExportError as error:
        if error.manifest is None:
            raise
        return str(error)
    return ""


def _normalize_activations(net: Any, image: Any) -> None:
    """Set each batch norm to divide by its input's RMS.

    With the initial statistics, activations decay into denormals, which slow the baseline unfairly. With
    per-channel means and variances, a random network amplifies rounding errors beyond fp16's tolerance.
    """
    import torch

    def set_variance(norm: Any, inputs: Any) -> None:
        norm.running_var.fill_(inputs[0].square().mean())

    norms = [module for module in net.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(set_variance) for norm in norms]
    with torch.no_grad():
        net(image)
    for hook in hooks:
        hook.remove()
