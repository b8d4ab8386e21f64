"""Latency of tumamba-mobile against baselines at its input size, or of TUMamba against its U-Net.

python benchmarks/model_speed.py runs/speed [--paper-size]

The files are written on the first run, which takes minutes; later runs only time them. All go through the
same writers, unverified, since the baselines' weights are untrained.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from deeplab import DeepLabV3Plus

from tumamba.export.graph.capture import Exportable, capture_graph
from tumamba.export.graph.passes import run_graph_passes
from tumamba.export.targets.base import get_writer_class
from tumamba.models import ModelConfig, TongueNet, build
from tumamba.models.presets import PRESETS
from tumamba.models.torch_runner import get_model_info
from tumamba.runtimes.runner import TARGETS, load_runner
from tumamba.runtimes.utils.streams import suppress_output
from tumamba.runtimes.utils.timing import time_alternately

SIZE = PRESETS["tumamba-mobile"].size


def build_deeplab() -> TongueNet:
    # SegFormer's config has the same input and output sizes.
    return TongueNet(replace(PRESETS["segformer"], arch="deeplabv3+", size=SIZE), DeepLabV3Plus())


def create_factory(config: ModelConfig, **changes: object) -> Callable[[], TongueNet]:
    return partial(build, replace(config, **changes))


# The first of each is what the others are compared with.
MOBILE = {
    "tumamba-mobile": create_factory(PRESETS["tumamba-mobile"]),
    "no-mamba": create_factory(PRESETS["tumamba-mobile"], mamba=False),
    "lraspp": create_factory(PRESETS["lraspp"], size=SIZE),
    "segformer": create_factory(PRESETS["segformer"], size=SIZE),
    "deeplabv3+": build_deeplab,
}
PAPER_SIZE = {arch: create_factory(PRESETS[arch]) for arch in ("unet", "tumamba")}


def write_artifact(net: TongueNet, path: Path, target: str, precision: str) -> None:
    images = torch.rand(2, 3, net.config.size, net.config.size) * 255
    # With initial batch-norm statistics the activations decay towards denormals, which are slow.
    torch.optim.swa_utils.update_bn([images], net)
    with suppress_output():
        graph = run_graph_passes(capture_graph(Exportable(net.eval(), None, 4).eval(), [images[:1]]))
        writer = get_writer_class(target)(graph, get_model_info(net))
        writer.write(path, precision, [[image[None].numpy()] for image in images])


def create_inference_call(path: Path, threads: int) -> Callable[[], object]:
    runner = load_runner(path, threads)
    image = np.random.default_rng(0).uniform(0, 255, runner.info.inputs[0].shape).astype(np.float32)
    return partial(runner, image)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, help="keeps the files; empty it after changing a model or a writer")
    parser.add_argument("--paper-size", action="store_true")
    parser.add_argument("--to", nargs="+", default=["onnx", "litert"])
    parser.add_argument("--precision", nargs="+", default=["fp32"])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--only", nargs="+", choices=MOBILE, default=MOBILE)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    models = PAPER_SIZE if arguments.paper_size else {name: MOBILE[name] for name in arguments.only}
    variants = [(target, precision) for target in arguments.to for precision in arguments.precision]

    print(f"| Runtime | Precision | Threads | {' | '.join(models)} |\n{'|---' * (3 + len(models))}|")
    for target, precision in [("onnx", "fp32")] if arguments.paper_size else variants:
        paths = [arguments.out / f"{name}.{precision}{TARGETS[target].suffix}" for name in models]
        for path, factory in zip(paths, models.values(), strict=True):
            if not path.exists():
                write_artifact(factory(), path, target, precision)
        for threads in arguments.threads:
            times = time_alternately(
                [create_inference_call(path, threads) for path in paths], seconds=0.4, min_runs=5
            )
            first, *others = map(np.median, times)
            cells = [f"{first:.2f} ms", *(f"{ms:.2f} ms, {ms / first:.2f}×" for ms in others)]
            print(f"| {target} | {precision} | {threads} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
