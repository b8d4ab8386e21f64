"""Bundles whose artifacts are placeholders, for tests of the self-check and of backend selection."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from add_model import add_model

from tumamba.runtimes.bundle.check import compute_slice_rms, read_device_check, write_tensors
from tumamba.runtimes.bundle.manifest import MANIFEST_NAME, compute_fingerprint, read_manifest

Arrays = Sequence[np.ndarray]


def write_bundle(
    directory: Path,
    inputs: Arrays,
    outputs: Arrays,
    tolerances: dict[str, float],
    scales: Arrays = (),
    int8_outputs: Arrays = (),
    **fields: Any,
) -> None:
    """Write `directory`/bundle with an artifact for each file name in `tolerances`, and add it to assets."""
    bundle = directory / "bundle"
    bundle.mkdir(parents=True)

    def write_files(prefix: str, tensors: Arrays) -> list[str]:
        names = [f"{prefix}{index}.bin" for index in range(len(tensors))]
        write_tensors(bundle, names, tensors)
        return names

    def create_specs(tensors: Arrays) -> list[dict[str, Any]]:
        return [
            {"name": f"x{index}", "shape": tensor.shape, "dtype": tensor.dtype.name}
            for index, tensor in enumerate(tensors)
        ]

    artifacts = []
    for name, tolerance in tolerances.items():
        (bundle / name).write_text(name)
        size_bytes, sha256 = compute_fingerprint(bundle / name)
        _, precision, extension = name.split(".")
        target, layout = {"onnx": ("onnx", "NCHW"), "tflite": ("litert", "NHWC")}[extension]
        verification = {
            "method": "built only",
            "runtime": "",
            "oracle": "reference loop",
            "error": 0,
            "scans": [],
        }
        artifacts.append(
            {"file": name, "target": target, "precision": precision, "layout": layout, "min_runtime": ""}
            | {
                "size_bytes": size_bytes,
                "sha256": sha256,
                "tolerance": tolerance,
                "verification": verification,
            }
            | {"check_outputs": write_files("int8_output", int8_outputs) if precision == "int8" else []}
        )
    check = {"inputs": write_files("input", inputs), "outputs": write_files("output", outputs)}
    manifest = (
        {"format_version": 1, "tumamba_version": "0", "name": "舌", "task": "tensors", "parameters": 0}
        | {"inputs": create_specs(inputs), "outputs": create_specs(outputs), "artifacts": artifacts}
        | {"check": check | {"scales": write_files("scale", scales)}}
    )
    (bundle / MANIFEST_NAME).write_text(json.dumps(manifest | fields))
    add_model(bundle, directory / "assets")


def write_backends_bundle(vectors: Path) -> None:
    """Write the bundle of PredictorTest.kt, whose model swaps two channels and subtracts 100."""
    image = np.random.default_rng(0).uniform(0, 255, (1, 3, 6, 8)).astype(np.float32)
    output = image[:, [1, 0, 2]] - 100
    tolerances = {"model.fp32.onnx": 1e-4, "model.fp32.tflite": 1e-4}
    tolerances |= {"model.fp16.tflite": 2e-2, "model.int8.tflite": 0.1}
    preprocessing = {"pixel_range": [0, 255]}
    write_bundle(
        vectors / "backends",
        [image],
        [output],
        tolerances,
        [],
        [output],
        task="segmentation",
        preprocessing=preprocessing,
    )


def write_self_check_cases(vectors: Path) -> None:
    """Write outputs of faulty and correct devices, each with Python's error and verdict."""
    generator = np.random.default_rng(0)
    # As in a detection head, the channels' scales differ by orders of magnitude.
    head = (generator.normal(size=(2, 3, 4, 5)) * np.reshape([300, 1, 1e-3], (3, 1, 1))).astype(np.float32)
    classes = (generator.random((1, 20, 20)) < 0.1) * generator.integers(1, 4, (1, 20, 20))
    outputs = [head, classes.astype(np.int64)]
    write_bundle(
        vectors / "self_check",
        [head],
        outputs,
        {"model.fp32.onnx": 1e-4, "model.fp16.onnx": 2e-2, "model.int8.onnx": 1.6},
        [np.maximum(compute_slice_rms(output), 1e-4) for output in outputs],
        [head * np.float32(1.5), outputs[1]],
    )
    _write_released_bundle(vectors / "released", head)

    cases = []
    for model in ("self_check", "released"):
        bundle = vectors / model / "assets/tumamba"
        manifest = read_manifest(bundle)
        for artifact in manifest.artifacts:
            check = read_device_check(bundle, manifest, artifact)
            for fault, actual in _generate_device_outputs(check.outputs, generator):
                path = f"{model}/{len(cases)}"
                for index, output in enumerate(actual):
                    output.astype("<f4").tofile(vectors / f"{path}.{index}")
                error = check.compute_error(actual)
                cases.append(
                    {"model": model, "artifact": artifact.file, "fault": fault, "path": path}
                    | {"error": error if math.isfinite(error) else None, "passes": error <= check.tolerance}
                )
    (vectors / "self_check.json").write_text(json.dumps(cases))


def _write_released_bundle(directory: Path, tensor: np.ndarray) -> None:
    """Write assets with only the keys of tumamba 0.1.0, which did not cap int8's tolerance."""
    write_bundle(directory, [tensor], [tensor], {"model.int8.onnx": 1.6})
    manifest = json.loads((directory / "bundle" / MANIFEST_NAME).read_text())
    del manifest["check"]["scales"], manifest["artifacts"][0]["check_outputs"]
    del manifest["inputs"][0]["dtype"], manifest["outputs"][0]["dtype"]
    (directory / "assets/tumamba" / MANIFEST_NAME).write_text(json.dumps(manifest))


def _generate_device_outputs(
    expected: Arrays, generator: np.random.Generator
) -> Iterator[tuple[str, Arrays]]:
    head, *discrete = expected
    for fault, output in {
        "none": head,
        "rounding": head * (1 + 1e-6 * generator.normal(size=head.shape)),
        "1% noise": head * (1 + 1e-2 * generator.normal(size=head.shape)),
        "zeros": head * 0,
        "shuffled": generator.permutation(head.ravel()).reshape(head.shape),
        "small channel zeroed": head * np.reshape([1, 1, 0], (3, 1, 1)),
        "NaN": np.where(head == head.max(), np.nan, head),
        "infinity": np.where(head == head.max(), np.inf, head),
        "wrong size": head[:1],
    }.items():
        yield fault, [output.astype(np.float32), *discrete]
    for classes in discrete:
        yield "empty mask", [head, classes * 0]
        for count in (1, 2, 30):
            yield (
                f"{count} mismatches",
                [head, classes + (np.arange(classes.size) < count).reshape(classes.shape)],
            )
