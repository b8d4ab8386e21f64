"""Checkpoints: safetensors files whose metadata holds the model's config and training digests."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..runtimes.errors import TumambaError
from ..runtimes.utils.files import open_atomic
from .net import ModelConfig, TongueNet, build
from .presets import get_preset

FORMAT_VERSION = 1
METADATA_KEY = "tumamba"
BUNDLED_CHECKPOINT = Path(__file__).with_name("tumamba-mobile.safetensors")


def write_tensors(path: Path, tensors: dict[str, Tensor], fields: dict[str, Any]) -> None:
    """Replace `path` atomically with `tensors`, and the JSON values `fields` as metadata."""
    metadata = {METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, **fields})}
    with open_atomic(path) as stream:
        stream.write(save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, metadata))
        stream.flush()
        os.fsync(stream.fileno())


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read the tensors and fields that `write_tensors` wrote to `path`."""
    if not path.is_file():
        raise TumambaError(f"{path} is not a file. Pass a checkpoint that `tumamba train` wrote.")
    try:
        with safe_open(path, "pt") as file:
            fields = json.loads((file.metadata() or {})[METADATA_KEY])
            if fields["format_version"] > FORMAT_VERSION:
                raise TumambaError(
                    f"{path} has format version {fields['format_version']}, and this tumamba reads up to "
                    f"{FORMAT_VERSION}. Upgrade tumamba."
                )
            return {name: file.get_tensor(name) for name in file.keys()}, fields  # noqa: SIM118
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        raise _create_format_error(path, error) from error


def save_checkpoint(net: TongueNet, path: str | Path, half: bool = False) -> None:
    """Write a checkpoint atomically.

    Args:
        net: The network.
        path: The safetensors file.
        half: Whether to store matrices and kernels in fp16. Vectors stay in fp32, as a variance can overflow.
    """
    tensors = {name: x.half() if half and x.dim() > 1 else x for name, x in net.state_dict().items()}
    write_tensors(
        Path(path), tensors, {"config": asdict(net.config), "training_digests": net.training_digests}
    )


def load_checkpoint(path: str | Path) -> TongueNet:
    """Read a checkpoint. This runs no code from it and downloads nothing.

    Args:
        path: The safetensors file.

    Returns:
        The network, in fp32 and in eval mode.
    """
    tensors, fields = read_tensors(Path(path))
    try:
        with torch.random.fork_rng(devices=[]):
            net = build(parse_config(fields["config"]))
        net.load_state_dict(tensors)
        net.training_digests = [str(digest) for digest in fields.get("training_digests", [])]
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise _create_format_error(path, error) from error
    return net.eval()


def parse_config(fields: dict[str, Any]) -> ModelConfig:
    """Rebuild a config from its stored `fields`. Missing ones take the class's defaults, not the preset's."""
    values: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in fields.items()}
    return type(get_preset(fields["arch"]))(**values)


def _create_format_error(path: str | Path, error: Exception) -> TumambaError:
    cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    return TumambaError(
        f"{path} is damaged or is not a tumamba checkpoint ({cause}). Pass a run's best.safetensors."
    )
