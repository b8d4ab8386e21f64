"""Validate and resolve the arguments of `tumamba bench`."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from ...runtimes.bench.artifacts import BenchmarkArtifact, find_artifacts
from ...runtimes.bench.results import TORCH_RUNTIME
from ...runtimes.bundle.manifest import MANIFEST_NAME, read_manifest
from ...runtimes.errors import TumambaError
from ...runtimes.runner import BUNDLED_MODEL

TORCH_RUNNER = "tumamba.models.torch_runner:TorchRunner"
# On a GPU PyTorch may round to TF32, so this check only confirms that the checkpoint is the same model.
TORCH_TOLERANCE = 2e-2


def split_paths(paths: list[Path], merge: bool) -> tuple[Path | None, list[Path]]:
    """Split the positional arguments into the model, if any, and the result files to merge."""
    result_files = [path for path in paths if path.suffix == ".json" and path.name != MANIFEST_NAME]
    models = [path for path in paths if path not in result_files]
    if len(models) > 1:
        raise TumambaError(f"Unexpected argument {models[1]}. Pass one bundle, and a second with --baseline.")
    if merge != bool(result_files):
        raise TumambaError(
            "--merge and .json results go together: tumamba bench [BUNDLE] --merge A.json B.json"
        )
    return (models[0] if models else None), result_files


def parse_thread_counts(threads: str | None) -> list[int]:
    """Parse `--threads` into sorted, distinct counts."""
    counts = [item.strip() for item in threads.split(",")] if threads else []
    if not all(count.isdecimal() and int(count) > 0 for count in counts):
        raise TumambaError(f"--threads is {threads!r}, expected positive integers such as 1,4.")
    return sorted(set(map(int, counts)))


def find_report_photos(paths: list[Path], bundle: Path | None) -> list[Path]:
    """Resolve `--photos` into the photos to overlay in the report of `bundle`."""
    from ...runtimes.images.decoding import find_photos

    if bundle is None or read_manifest(bundle).tongue is None:
        raise TumambaError("--photos adds overlays to a tongue model's report. Pass that model's bundle.")
    if photos := find_photos(paths):
        return photos
    raise TumambaError(f"There is no photo in {paths[0]}. Pass a photo or a directory of photos to --photos.")


def resolve_artifacts(model: Path | None, checkpoint: Path | None) -> list[BenchmarkArtifact]:
    """Return the files of `model`, or of the bundled model for None, followed by `checkpoint`."""
    model = model or BUNDLED_MODEL
    artifacts = [_describe_checkpoint(model)] if model.suffix == ".safetensors" else find_artifacts(model)
    if checkpoint:
        # An int8 artifact may have expected outputs of its own.
        checks = [artifact.check for artifact in sorted(artifacts, key=lambda x: x.precision == "int8")]
        check = replace(checks[0], tolerance=TORCH_TOLERANCE) if checks[0] else None
        artifacts.append(replace(_describe_checkpoint(checkpoint), check=check))
    return artifacts


def _describe_checkpoint(checkpoint: Path) -> BenchmarkArtifact:
    if not checkpoint.is_file():
        raise TumambaError(f"{checkpoint} is not a file. Pass a checkpoint that `tumamba train` wrote.")
    if find_spec("torch") is None:
        raise TumambaError("Timing a checkpoint needs PyTorch. In the checkout, run: pip install .")
    return BenchmarkArtifact(checkpoint.absolute(), checkpoint.stem, TORCH_RUNTIME, TORCH_RUNNER, "fp32")
