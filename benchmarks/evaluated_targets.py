"""Size and accuracy of the bundled model's Core ML and TensorRT files, evaluated op by op.

python benchmarks/evaluated_targets.py BIOHIT_DIRECTORY [--to coreml,tensorrt]

Export scores only the files that run natively. This scores the others on the test split, after calibrating
int8 on the training split. It feeds the table in docs/model-card.md.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from tumamba.export.graph.capture import Exportable, capture_graph
from tumamba.export.graph.passes import run_graph_passes
from tumamba.export.targets.base import get_writer_class
from tumamba.export.tasks.gate import FunctionRunner
from tumamba.export.tasks.tongue import TongueTask
from tumamba.models.checkpoint import BUNDLED_CHECKPOINT, load_checkpoint
from tumamba.models.torch_runner import TorchRunner, get_model_info
from tumamba.runtimes import Segmenter
from tumamba.runtimes.bundle.manifest import compute_fingerprint
from tumamba.runtimes.datasets import find_samples
from tumamba.runtimes.evaluation import evaluate
from tumamba.runtimes.runner import TARGETS
from tumamba.runtimes.splits import select_split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--to", default="coreml,tensorrt")
    arguments = parser.parse_args()

    net = load_checkpoint(BUNDLED_CHECKPOINT)
    info, test_samples = get_model_info(net), select_split(find_samples([arguments.data]), "test")
    calibration = TongueTask(info).load_data(arguments.data).calibration.inputs
    graph = run_graph_passes(
        capture_graph(Exportable(net, None, 4).eval(), [torch.zeros(info.inputs[0].shape)])
    )
    reference = evaluate(Segmenter(TorchRunner(net)), test_samples).scores["miou"]

    print(f"| File | MB | mIoU on {len(test_samples)} photos | Change |\n|---|---|---|---|")
    print(f"| PyTorch | | {reference:.3f} | |")
    for target in arguments.to.split(","):
        writer = get_writer_class(target)(graph, info)
        for precision in ("fp32", "fp16", "int8"):
            with TemporaryDirectory() as directory:
                path = Path(directory, f"model.{precision}{TARGETS[target].suffix}")
                writer.write(path, precision, calibration)
                runner = FunctionRunner(info, writer.load_artifact(path, precision).executors[0].run)
                miou = evaluate(Segmenter(runner), test_samples).scores["miou"]
                size = compute_fingerprint(path)[0] / 1e6
                print(f"| `{path.name}` | {size:.2f} | {miou:.3f} | {miou - reference:+.3f} |", flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main()
