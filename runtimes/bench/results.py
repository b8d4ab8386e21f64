"""The JSON of `tumamba bench --json`, of a bundle's bench.json and of the Android app's benchmark."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

FORMAT_VERSION = 1
RESULTS_NAME = "bench.json"
TORCH_RUNTIME = "torch"

PositiveFloat = Annotated[float, Meta(gt=0)]


class Record(Struct):
    """A struct whose floats are finite."""

    def __post_init__(self) -> None:
        for name, value in structs.asdict(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise ValueError(f"{name} is {value}")


class Device(Record, kw_only=True):
    name: str
    """The key that rows refer to. In a merge, a newer device replaces an older one of the same name."""
    os: str
    cpu: str
    cores: int | None = None
    details: dict[str, str] = {}
    """Other properties that affect speed: GPU, power mode, clocks, temperature."""


class Window(Record, kw_only=True):
    """One interval of a sustained run."""

    start_s: float
    p50_ms: PositiveFloat


class Baseline(Record, kw_only=True):
    """A model timed in alternation with the row's file, on the same runtime, backend and threads."""

    model: str
    input_shape: tuple[int, ...] = ()
    p50_ms: float
    ratio: PositiveFloat
    """The baseline's p50 divided by the row's. Above 1, the row's file is faster."""


class Row(Record, kw_only=True):
    """One file on one backend at one thread count. Unmeasured fields are null."""

    device: str
    model: str
    file: str
    sha256: str | None = None
    precision: str | None = None
    runtime: str
    """A target's name, or TORCH_RUNTIME."""
    runtime_version: str | None = None
    backend: str
    """The requested backend."""
    backend_used: str | None = None
    fell_back: bool = False
    """An accelerator was requested, but the CPU ran the model."""
    accelerated_share: float | None = None
    """The fraction of ops, 0 to 1, on the GPU or the Neural Engine."""
    threads: int | None = None
    details: dict[str, str] = {}

    status: Literal["ok", "unchecked", "wrong", "failed"]
    """ok: the check input gave the expected output. unchecked: there was no expected output."""
    message: str | None = None
    error: float | None = None
    """`compute_output_error` against the expected output; null if it is not finite."""
    tolerance: float | None = None

    runs: int = 0
    p50_ms: float | None = None
    p90_ms: float | None = None
    p95_ms: float | None = None
    p99_ms: float | None = None
    min_ms: float | None = None
    max_ms: float | None = None
    mean_ms: float | None = None
    std_ms: float | None = None
    compute_ms: float | None = None
    """Measured on the accelerator, excluding transfers."""
    transfer_ms: float | None = None
    pre_ms: float | None = None
    post_ms: float | None = None
    load_ms: float | None = None
    first_ms: float | None = None
    peak_memory_mb: float | None = None
    sustained: list[Window] = []
    baseline: Baseline | None = None
    profile: dict[str, Annotated[float, Meta(ge=0, le=1e9)]] = {}
    """Each module's time in ms, excluding its submodules. Only `--profile` fills it."""

    @property
    def is_artifact(self) -> bool:
        """False for a PyTorch checkpoint, which is timed for comparison and never recommended."""
        return self.runtime != TORCH_RUNTIME

    @property
    def typical_ms(self) -> float | None:
        """The median, or the mean in a stored row that has no median."""
        return self.mean_ms if self.p50_ms is None else self.p50_ms

    @property
    def backend_label(self) -> str:
        """The runtime, the backend that ran and the thread count, for display."""
        backend = (self.backend_used or self.backend).replace("ExecutionProvider", "")
        threads = f", {self.threads} thread{'s' * (self.threads > 1)}" if self.threads else ""
        return f"{self.runtime} {backend}{threads}"

    @property
    def notes(self) -> list[str]:
        """The row's message and secondary measurements, as sentences."""
        notes, details = [self.message] if self.message else [], dict(self.details)
        if self.fell_back:
            notes.append(f"Requested {self.backend}, but it fell back to the CPU.")
        if self.accelerated_share is not None:
            unit = details.pop("accelerator", "accelerator")
            notes.append(f"{self.accelerated_share:.0%} of the ops are on the {unit}.")
        if self.compute_ms is not None and self.transfer_ms is not None:
            notes.append(f"Compute {self.compute_ms:.2f} ms, transfers {self.transfer_ms:.2f} ms.")
        if baseline := self.baseline:
            comparison = (
                f"{baseline.ratio:.2f}× as fast as"
                if baseline.ratio >= 1
                else f"{1 / baseline.ratio:.2f}× slower than"
            )
            size = f" at {'×'.join(map(str, baseline.input_shape[-2:]))}" if baseline.input_shape else ""
            notes.append(f"{comparison} {baseline.model}{size} ({baseline.p50_ms:.2f} ms).")
        if self.sustained:
            first, last = self.sustained[0], self.sustained[-1]
            notes.append(
                f"Sustained: {first.p50_ms:.2f} ms at first, {last.p50_ms:.2f} ms at the end "
                f"({last.p50_ms / first.p50_ms - 1:+.0%})."
            )
        return notes + [f"{key}: {value}" for key, value in details.items()]


class Results(Record, kw_only=True):
    format_version: int = FORMAT_VERSION
    devices: list[Device] = []
    rows: list[Row] = []
