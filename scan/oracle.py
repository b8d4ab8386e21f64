"""Reference outputs for scan verification: the CUDA kernel, its recordings, or the float64 loop."""

from pathlib import Path
from typing import Literal

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from .cases import HARD_STEPS, ScanInputs, generate_scan_inputs
from .cuda import find_kernel
from .reference import compute_reference_scan
from .shape import ScanShape

RECORDING = Path(__file__).with_name("kernel_outputs.safetensors")
RECORDED_SHAPE = ScanShape(batch=1, groups=2, channels=4, length=299, state=8)
FIELDS = ("u", "delta", "A", "B", "C", "y")


def get_oracle_name() -> Literal["CUDA kernel", "recorded kernel outputs", "reference loop"]:
    if torch.cuda.is_available() and find_kernel():
        return "CUDA kernel"
    return "recorded kernel outputs" if RECORDING.exists() else "reference loop"


def compute_reference_output(inputs: ScanInputs) -> Tensor:
    if torch.cuda.is_available() and (kernel := find_kernel()):
        return kernel(*(x.cuda() for x in inputs)).cpu()
    return compute_reference_scan(*inputs)[0].float()


def load_recorded_cases() -> list[tuple[ScanInputs, Tensor]]:
    """Return inputs with the CUDA kernel's outputs, if `record_kernel_outputs` has saved any."""
    if not RECORDING.exists():
        return []
    tensors = load_file(RECORDING)
    return [(tuple(case[:-1]), case[-1]) for case in zip(*(tensors[name] for name in FIELDS), strict=True)]


def record_kernel_outputs() -> None:
    if get_oracle_name() != "CUDA kernel":
        raise RuntimeError("Recording needs a GPU and mamba-ssm's CUDA scan.")
    inputs = [generate_scan_inputs(RECORDED_SHAPE, steps) for steps in HARD_STEPS]
    columns = zip(*((*case, compute_reference_output(case)) for case in inputs), strict=True)
    save_file(dict(zip(FIELDS, map(torch.stack, columns), strict=True)), RECORDING)
