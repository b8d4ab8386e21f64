"""Load weights as training scripts save them, without running any code from the file."""

import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ...runtimes.errors import TumambaError, format_parameter

Weights = dict[str, Tensor]

# Where a checkpoint contains several copies, such as an average beside the model, the first of these is used.
PREFERRED_KEYS = ("state_dict", "model", "model_state_dict", "network_weights", "params", "net")
PROFILER_KEYS = ("total_ops", "total_params")  # thop leaves these buffers on every layer.
MAX_LISTED_KEYS = 5


def load_weights(module: nn.Module, path: Path) -> None:
    """Load every weight of a module from a checkpoint.

    Args:
        module: The model to load into.
        path: A .safetensors file, or a pickle that contains a state dict at any key and with any prefix.

    Raises:
        TumambaError: If the file is unreadable, or a key is missing, unexpected or of the wrong shape.
    """
    expected = module.state_dict()
    saved = _select_state_dict(_read_checkpoint(path), expected, path)
    try:
        missing, unexpected = module.load_state_dict(saved, strict=False)
    except RuntimeError as error:
        shapes = [
            f"{key} is {tuple(saved[key].shape)} in the file and {tuple(expected[key].shape)} in the model"
            for key in re.findall(r"size mismatch for (\S+):", str(error))
            if key in saved
        ]
        problems = [f"wrong shape {_format_list(shapes)}" if shapes else " ".join(str(error).split())]
    else:
        # safetensors keeps one name of a tied weight.
        loaded_pointers = {expected[key].data_ptr() for key in expected.keys() & saved.keys()}
        missing = [
            k
            for k in missing
            if expected[k].data_ptr() not in loaded_pointers and not k.endswith(PROFILER_KEYS)
        ]
        key_groups = (("missing", missing), ("not in the model", unexpected))
        problems = [f"{problem} {_format_list(keys)}" for problem, keys in key_groups if keys]
    if problems:
        raise TumambaError(
            f"{path} does not match the model: {'; '.join(problems)}. "
            f"Build the model as it was trained, with {format_parameter('kwargs')}."
        )


def _format_list(items: Collection[str]) -> str:
    more = ", ..." if len(items) > MAX_LISTED_KEYS else ""
    return f"({len(items)}): {', '.join(list(items)[:MAX_LISTED_KEYS])}{more}"


class _DiscardingDict(dict[str, Any]):
    def update(self, *args: Any, **kwargs: Any) -> None:
        pass


class _PlaceholderFactory:
    """Replaces any class or function that a checkpoint names: arguments, configs, NumPy scores."""

    def __new__(cls, *args: Any) -> Any:
        # The safe unpickler sets items only on plain mappings, and passes any other state to __dict__.
        placeholder = OrderedDict()
        placeholder.__dict__ = _DiscardingDict()
        return placeholder


def _read_checkpoint(path: Path) -> Any:
    if not path.is_file():
        raise TumambaError(
            f"{path} is not a file. Pass {format_parameter('weights')} a .pth, .ckpt or .safetensors file."
        )
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        with torch.serialization.safe_globals([(_PlaceholderFactory, name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        legacy_format_hint = f"PyTorch {torch.__version__} reads only the zip format of 1.6 and later safely"
        cause = legacy_format_hint if "not in the zipfile format" in str(error) else type(error).__name__
        raise TumambaError(
            f"{path} cannot be read as plain weights ({cause}). "
            "Check that the file is complete, or save it again with torch.save(model.state_dict(), ...)."
        ) from error


def _find_state_dicts(
    saved: Any, key_path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Weights]]:
    if isinstance(saved, list | tuple):
        saved = dict(enumerate(saved))
    if not isinstance(saved, dict):
        return
    if tensors := {k: v for k, v in saved.items() if isinstance(k, str) and isinstance(v, Tensor)}:
        yield key_path, {key: value for key, value in tensors.items() if not key.endswith(PROFILER_KEYS)}
    if len(key_path) < 3:
        for key, value in saved.items():
            yield from _find_state_dicts(value, (*key_path, str(key)))


def _strip_prefix(weights: Weights, expected: Weights) -> tuple[str, Weights]:
    """Return the prefix that a wrapper added, such as `module.`, and the weights with it removed."""
    weights = {key.replace("_orig_mod.", ""): value for key, value in weights.items()}
    match_counts = {"": 0, "module.": 0}
    for key in weights:
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
            if key[start:] in expected:
                match_counts[key[:start]] = match_counts.get(key[:start], 0) + 1
    prefix = max(match_counts, key=lambda prefix: (match_counts[prefix], prefix[:-1] in PREFERRED_KEYS))
    return prefix, {key[len(prefix) :]: value for key, value in weights.items() if key.startswith(prefix)}


def _select_state_dict(saved: Any, expected: Weights, path: Path) -> Weights:
    candidates = {
        key_path: (weights, *_strip_prefix(weights, expected))
        for key_path, weights in _find_state_dicts(saved)
    }
    if not candidates:
        raise TumambaError(
            f"{path} contains no state dict. A whole pickled model is not opened, since that runs its code: "
            "save it with torch.save(model.state_dict(), ...)."
        )
    matches = {
        key_path: len(weights.keys() & expected.keys()) for key_path, (_, _, weights) in candidates.items()
    }
    best_paths = [key_path for key_path in candidates if matches[key_path] == max(matches.values())]
    key_path = next(
        (key_path for key in PREFERRED_KEYS for key_path in best_paths if key_path[-1:] == (key,)),
        best_paths[0],
    )
    all_weights, prefix, weights = candidates[key_path]
    if len(best_paths) > 1 and matches[key_path]:
        names = ", ".join("/".join(key_path) for key_path in best_paths)
        warnings.warn(f"{path} contains several models ({names}); using {'/'.join(key_path)}", stacklevel=1)
    if len(all_weights) > len(weights):
        skipped_count = len(all_weights) - len(weights)
        warnings.warn(
            f"Using the keys under {prefix} in {path}, and skipping {skipped_count} others", stacklevel=1
        )
    return weights
