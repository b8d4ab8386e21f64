"""Time one Mamba-2 block as tumamba exports it, against two baselines with the same weights.

    pip install transformers
    python benchmarks/mamba2_block.py --targets onnx litert --lengths 256 1024 4096 --keep DIRECTORY

The baselines go through the standard converters: transformers' layer, and on ONNX Runtime the same block with
its `LinearAttention` op as the scan. Latency is the median on one thread, with a length's files interleaved.
"""

import argparse
import shutil
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from stock_runtimes import load_stock_runner
from torch import Tensor, nn

from tumamba.export import export_model
from tumamba.runtimes.runner import TARGETS, load_runner
from tumamba.runtimes.utils.timing import time_alternately
from tumamba.scan import chunk_op
from tumamba.scan.standins.mamba2 import Mamba2

WIDTH, HEADS, HEAD_SIZE, STATE_SIZE = 192, 6, 64, 64
VARIANTS = {"onnx": ("tumamba", "transformers", "LinearAttention"), "litert": ("tumamba", "transformers")}


def build_block(variant: str, chunk_size: int = 64) -> nn.Module:
    torch.manual_seed(0)
    block = Mamba2(WIDTH, STATE_SIZE, headdim=HEAD_SIZE).eval()
    nn.init.zeros_(block.D)  # The skip term would hide a wrong scan.
    if variant != "transformers":
        return block
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    sizes = {"num_heads": HEADS, "head_dim": HEAD_SIZE, "state_size": STATE_SIZE, "chunk_size": chunk_size}
    mixer = Mamba2Mixer(Mamba2Config(hidden_size=WIDTH, n_groups=1, **sizes), layer_idx=0)
    mixer.load_state_dict(block.state_dict())
    return mixer.eval()


def call_linear_attention(
    x: Tensor, dt: Tensor, log_decay: Tensor, B: Tensor, C: Tensor
) -> tuple[Tensor, Tensor]:
    """`chunk_scan_op` as ONNX Runtime's op, whose heads can share a query but not a key."""
    value, key = (x * dt.unsqueeze(3)).flatten(2), B.flatten(2).repeat(1, 1, HEADS)
    y, state = torch.onnx.ops.symbolic_multi_out(
        "com.microsoft::LinearAttention",
        [C.flatten(2), key, value, None, log_decay],  # pyright: ignore[reportArgumentType]
        {"q_num_heads": 1, "kv_num_heads": HEADS, "update_rule": "gated", "scale": 1.0},
        dtypes=[torch.float32] * 2,
        shapes=[value.shape, (1, HEADS, STATE_SIZE, HEAD_SIZE)],
        version=1,
    )
    return y.reshape(x.shape), state


def write_artifact(variant: str, target: str, x: Tensor, path: Path, chunk_size: int) -> None:
    block = build_block(variant, chunk_size)
    if variant == "tumamba":
        with TemporaryDirectory() as bundle:
            shutil.copy(Path(bundle, export_model(block, x, bundle, [target]).artifacts[0].file), path)
    elif target == "onnx":
        with patch.object(chunk_op, "chunk_scan_op", call_linear_attention):
            torch.onnx.export(block, (x,), path, external_data=False, verbose=False)
    else:
        import litert_torch

        litert_torch.convert(block, (x,)).export(str(path))


def load_call(variant: str, path: Path, x: np.ndarray) -> Callable[[], np.ndarray]:
    if variant != "tumamba":
        return load_stock_runner(path, x)
    runner = load_runner(path, 1)
    return lambda: runner(x)[0]


def compare_variants(target: str, length: int, directory: Path, chunk_size: int) -> str:
    """Export the files that `directory` lacks, check their outputs, and return one row of the table."""
    x, calls = torch.randn(1, length, WIDTH), {}
    with torch.no_grad():
        expected = build_block("tumamba")(x).numpy()
    for variant in VARIANTS[target]:
        suffix = f"-chunk{chunk_size}" * (variant == "transformers") + TARGETS[target].suffix
        if not (path := directory / f"{variant}-{length}{suffix}").exists():
            with redirect_stdout(sys.stderr):
                write_artifact(variant, target, x, path, chunk_size)
        calls[variant] = load_call(variant, path, x.numpy())
        error = np.linalg.norm(calls[variant]() - expected) / np.linalg.norm(expected)
        if not error < 1e-4:
            raise RuntimeError(f"{path} has a relative error of {error:.1e}")
    latency, *baselines = map(np.median, time_alternately(list(calls.values()), 1, 5))
    cells = [f"{ms:.2f} ms" for ms in (latency, *baselines)] + ["-"] * (2 - len(baselines))
    return f"| {target} | {length:,} | {' | '.join(cells)} | {min(baselines) / latency:.1f}× |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--targets", nargs="+", choices=VARIANTS, default=["onnx"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[256])
    parser.add_argument("--chunk-size", type=int, default=64, help="of transformers' layer")
    parser.add_argument("--keep", type=Path, help="a directory whose exported files are reused")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| Runtime | Length | tumamba | transformers | LinearAttention | Speedup |\n" + "|---" * 6 + "|")
    with TemporaryDirectory() as temporary_directory:
        (directory := args.keep or Path(temporary_directory)).mkdir(parents=True, exist_ok=True)
        for target in args.targets:
            for length in args.lengths:
                print(compare_variants(target, length, directory, args.chunk_size), flush=True)


if __name__ == "__main__":
    main()
