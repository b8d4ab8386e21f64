"""A bundle's manifest.json, and the part of it that every artifact embeds."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from ..errors import TumambaError

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
REPORT_NAME = "report.html"
METADATA_KEY = "tumamba"

Precision = Literal["fp32", "fp16", "int8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
Layout = Literal["NCHW", "NHWC"]
Method = Literal["run natively", "evaluated op by op", "built only"]
TaskName = Literal["tongue", "tensors", "classification", "segmentation", "restoration"]
OracleName = Literal["CUDA kernel", "recorded kernel outputs", "reference loop"]
Dtype = Literal["float32", "int64"]
Fit = Literal["stretch", "crop", "letterbox"]
Interpolation = Literal["area", "bilinear", "bicubic"]
PositiveInt = Annotated[int, Meta(gt=0)]


def _require_plain_names(*names: str) -> None:
    for name in names:
        if name in ("", ".", "..") or any(separator in name for separator in "/\\:"):
            raise ValueError(f"{name!r} is not a file inside the bundle")


class TensorSpec(Struct, kw_only=True):
    """An input or output, in PyTorch's axis order regardless of the artifact's layout."""

    name: str
    shape: tuple[Annotated[int, Meta(ge=0)], ...]
    """The size of a dynamic axis is the one in the check tensors."""
    dtype: Dtype = "float32"
    dynamic_axes: list[int] = []


class TongueSpec(Struct, kw_only=True):
    """Pre- and postprocessing of a tongue model, whose input is an upright RGB photo in 0..255."""

    input_size: PositiveInt
    output_size: PositiveInt
    fit: Literal["letterbox", "stretch"] = "letterbox"
    pad_value: int = 0
    threshold: float = 0.0
    """A pixel is tongue where its logit, upsampled bilinearly to the photo, exceeds this value."""
    min_area: float = 0.002
    """The mask is empty if a smaller fraction of the photo's logits exceeds `threshold`."""


class Preprocessing(Struct, kw_only=True):
    """Conversion of an upright photo to a (batch, 1 or 3, height, width) input, in gray or RGB."""

    pixel_range: tuple[float, float]
    """The input values of black and white, before `Normalization`. A restored image has the same range."""
    fit: Fit = "stretch"
    crop_fraction: Annotated[float, Meta(gt=0, le=1)] = 1.0
    """For fit="crop": the photo is resized to cover input size / `crop_fraction`, then center-cropped."""
    interpolation: Interpolation = "area"
    """Bilinear and bicubic are antialiased, as in Pillow and torchvision."""
    pad_value: int = 0
    """For fit="letterbox": the padding's gray level, in 0..255."""


class Normalization(Struct, kw_only=True):
    """The graph begins with (x - mean) / std on each channel of its first input."""

    mean: list[float]
    std: list[float]


class ModelInfo(Struct, kw_only=True):
    """The model's interface. Each artifact embeds it as JSON under METADATA_KEY."""

    format_version: int = FORMAT_VERSION
    name: str
    task: TaskName
    parameters: int
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    tongue: TongueSpec | None = None
    normalization: Normalization | None = None
    preprocessing: Preprocessing | None = None
    """Always set for classification, segmentation and restoration. A tongue model has `tongue` instead."""
    labels: list[str] = []
    """Class names by index, or empty. A one-channel segmentation output has two classes."""
    training_digests: list[str] = []
    """`compute_photo_digest` of each photo the weights were trained or selected on; empty if unknown."""


class ScanCheck(Struct, kw_only=True):
    module: str
    shape: tuple[int, int, int, int, int]
    """Batch, groups, channels, length, state."""
    lowering: str
    error: float
    """Maximum relative L2 error over the model's own scan inputs and the seeded stress inputs."""


class Verification(Struct, kw_only=True):
    method: Method
    runtime: str
    oracle: OracleName
    error: float
    """Maximum `compute_output_error` against PyTorch."""
    scans: list[ScanCheck]
    mask_agreement: float | None = None
    """mIoU in % between this artifact's masks and fp32's."""
    notes: list[str] = []
    """Further checks, such as a run on the GPU accelerator or an engine build."""
    inputs: list[str] = []
    """The inputs that the outputs were compared on, such as "held-out photos in 0..255 (8)"."""


class Score(Struct, kw_only=True):
    """An artifact's result on the task's metric."""

    metric: str
    """A display name, such as "top-1", "mIoU", "PSNR" or "top-1 agreement". Higher is better."""
    value: float
    reference: float | None = None
    """PyTorch's value on the same samples. None if the metric is agreement with PyTorch."""
    sample_count: int
    held_out: bool | None = True
    """False if they include training or calibration samples. None if the training set is unknown."""


class Artifact(Struct, kw_only=True):
    file: str
    target: str
    precision: Precision
    layout: Layout
    """NHWC moves the channels of every rank-4 input and output last."""
    size_bytes: int
    sha256: str
    min_runtime: str
    tolerance: float
    """The maximum `compute_output_error` on the check input for a device. Readers cap it at MAX_TOLERANCE."""
    verification: Verification
    latency: dict[str, float] = {}
    """`p50_ms` and so on, on one thread of the exporting machine, where the artifact runs natively."""
    miou: float | None = None
    score: Score | None = None
    float_layers: list[str] = []
    """Layers that an int8 or fp16 artifact keeps in higher precision, on request or to pass the gate."""
    low_precision_share: float | None = None
    """The fraction of multiply-adds that run in the artifact's precision, in 0..1."""
    gpu_unsupported_ops: list[str] = []
    """One line for each operator that the target's mobile GPU delegate rejects."""
    check_outputs: list[str] = []
    """Replaces `Check.outputs` for an int8 artifact whose calibration does not cover the check input."""

    def __post_init__(self) -> None:
        _require_plain_names(self.file, *self.check_outputs)


class Check(Struct, kw_only=True):
    """Raw little-endian files with the shapes and dtypes of the model's tensors. They contain no photo."""

    inputs: list[str]
    outputs: list[str]
    scales: list[str] = []
    """For each output, one float32 for each index of each axis: see `compute_output_error`."""

    def __post_init__(self) -> None:
        _require_plain_names(*self.inputs, *self.outputs, *self.scales)


class Manifest(ModelInfo, kw_only=True):
    tumamba_version: str
    source_sha256: str = ""
    """The digest of the interface, graph and weights, which all artifacts of a bundle share."""
    check: Check
    artifacts: list[Artifact]
    miou: float | None = None
    """PyTorch's score on the photos that the artifacts' `miou` was measured on."""
    forward_kwargs: dict[str, str] = {}
    """The `repr` of each constant argument of `forward`."""
    deterministic: bool = False
    """Whether sampling in eval mode was replaced by its noise-free result."""
    weights_given: bool | None = None
    """False if FILE.py:FACTORY was exported without a weights file. None if unknown."""
    support_directories: dict[str, str] = {}
    """The `compute_fingerprint` SHA-256 of each directory for app developers. tumamba never loads them."""

    def __post_init__(self) -> None:
        _require_plain_names(*self.support_directories)


Document = TypeVar("Document", bound=Struct)


def to_json(document: object, indent: int = -1) -> bytes:
    """Encode a document as UTF-8 JSON.

    Args:
        document: A struct or built-in value. NumPy scalars are encoded as numbers.
        indent: Spaces for each level, or -1 for a single line.

    Returns:
        The encoded document.
    """
    encoded = msgspec.json.encode(document, enc_hook=lambda scalar: scalar.item())
    return msgspec.json.format(encoded, indent=indent)


def parse_versioned(
    schema: type[Document], text: str | bytes, source: Path, max_version: int = FORMAT_VERSION
) -> Document:
    """Parse and validate JSON that has a `format_version` key.

    Args:
        schema: The struct to decode into.
        text: The JSON document.
        source: The path that error messages name.
        max_version: The highest supported format version.

    Returns:
        The decoded struct.
    """
    try:
        fields = json.loads(text)
        if fields["format_version"] > max_version:
            raise TumambaError(
                f"{source} has format version {fields['format_version']}, and this tumamba reads up to "
                f"{max_version}. Upgrade tumamba."
            )
        return msgspec.convert(fields, schema, strict=False)
    except msgspec.ValidationError as error:
        cause = str(error)
    except (ValueError, KeyError, TypeError) as error:
        cause = f"{type(error).__name__}: {error}"
    raise TumambaError(f"{source} is damaged or is not tumamba's ({cause}). Copy or write it again.")


def read_manifest(bundle: Path) -> Manifest:
    """Read a bundle's manifest.

    Args:
        bundle: The bundle directory.

    Returns:
        The validated manifest.
    """
    path = bundle / MANIFEST_NAME
    if not path.is_file():
        raise TumambaError(f"{bundle} has no {MANIFEST_NAME}. Pass a directory that `tumamba export` wrote.")
    return parse_versioned(Manifest, path.read_bytes(), path)


def compute_fingerprint(artifact: Path) -> tuple[int, str]:
    """Hash a file, or the files of a package directory in path order.

    Args:
        artifact: The file or directory.

    Returns:
        The total size in bytes, and the hexadecimal SHA-256.
    """
    files = [artifact]
    if artifact.is_dir():
        # Finder leaves hidden files in packages.
        files = sorted((f for f in artifact.rglob("[!.]*") if f.is_file()), key=Path.as_posix)
    digest, size = hashlib.sha256(), 0
    for file in files:
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
                size += len(block)
    return size, digest.hexdigest()


def get_verified_artifact_path(bundle: Path, artifact: Artifact) -> Path:
    """Locate an artifact and require that its SHA-256 matches the manifest.

    Args:
        bundle: The bundle directory.
        artifact: The artifact's manifest entry.

    Returns:
        The artifact's path.
    """
    path = bundle / artifact.file
    if not path.exists():
        raise TumambaError(f"{path} is in the manifest but missing. Copy or export the bundle again.")
    if compute_fingerprint(path)[1] != artifact.sha256:
        raise TumambaError(f"{path} does not match the manifest's hash. Copy or export the bundle again.")
    return path
