"""The Core ML target: an ML Program in an .mlpackage."""

import io
import json
from contextlib import redirect_stderr
from functools import cached_property
from pathlib import Path
from typing import Any
from uuid import NAMESPACE_URL, uuid5

import numpy as np
import torch

from ....runtimes.bundle.manifest import METADATA_KEY, Precision, TensorSpec, to_json
from ....runtimes.runners.coreml import (
    MIN_MACOS_VERSION,
    CoreMLRunner,
    convert_to_pixels,
    import_coremltools,
)
from ...graph.capture import create_example_inputs
from ...precision.graph import PrecisionGraph
from ...tasks.hints import TargetHints, get_target_hints
from ..base import Arrays, ArtifactExecutor, ExecutionMethod, LoadedArtifact, Writer
from .decompositions import COREML_DECOMPOSITIONS
from .frontend import export_program

MASK_OUTPUT_NAME = "labels"
# Core ML has no int64.
FEATURE_DTYPES = {"float32": np.float32, "int64": np.int32}


class CoreMLWriter(Writer):
    required_module = "coremltools"
    decompositions = COREML_DECOMPOSITIONS
    int8_scan_precision = "fp16"

    @cached_property
    def _hints(self) -> TargetHints:
        return get_target_hints(self.info)

    @cached_property
    def _exported_program(self) -> torch.export.ExportedProgram:
        return export_program(self.lowered, create_example_inputs(self.graph), self._hints.mask_threshold)

    def write_fp32(self, path: Path) -> None:
        self._save_program(self._create_program(), path)

    def create_precision_graph(self, precision: Precision) -> PrecisionGraph:
        import_coremltools()  # Suppresses the warnings of the first import.
        from .precision import CoreMLPrecisionGraph

        return CoreMLPrecisionGraph(self._create_program, self._save_program)

    def _create_program(self) -> Any:
        ct = import_coremltools()
        outputs = [ct.TensorType(spec.name, dtype=FEATURE_DTYPES[spec.dtype]) for spec in self.info.outputs]
        if self._hints.mask_threshold is not None:
            outputs.append(ct.TensorType(MASK_OUTPUT_NAME, dtype=np.int32))
        return self._convert(self._exported_program, outputs=outputs, convert_to="milinternal")

    def _save_program(self, program: Any, path: Path) -> None:
        pipeline = import_coremltools().PassPipeline.EMPTY
        model = self._convert(program, pass_pipeline=pipeline, skip_model_load=True)
        self._set_metadata(model)
        _save_reproducibly(model, path.absolute())

    def _convert(self, source: Any, **options: Any) -> Any:
        ct = import_coremltools()
        with redirect_stderr(io.StringIO()):  # Its progress bars cannot be disabled.
            return ct.convert(
                source,
                inputs=list(map(self._create_input_type, self.info.inputs)),
                minimum_deployment_target=ct.target.iOS17,  # The first with int8 activations.
                compute_precision=ct.precision.FLOAT32,  # The precision plan sets the types.
                **options,
            )

    def _create_input_type(self, spec: TensorSpec) -> Any:
        ct = import_coremltools()
        if self._hints.image_input:
            return ct.ImageType(spec.name, spec.shape)
        return ct.TensorType(spec.name, spec.shape or (1,), FEATURE_DTYPES[spec.dtype])

    def _set_metadata(self, model: Any) -> None:
        hints, metadata = self._hints, model.user_defined_metadata
        model.short_description = f"{self.info.name}, exported by tumamba"
        metadata[METADATA_KEY] = to_json(self.info).decode()
        if hints.input_description:
            model.input_description[self.info.inputs[0].name] = hints.input_description
        if hints.output_description:
            model.output_description[self.info.outputs[0].name] = hints.output_description
        if hints.mask_threshold is not None:
            metadata["com.apple.coreml.model.preview.type"] = "imageSegmenter"
            metadata["com.apple.coreml.model.preview.params"] = json.dumps({"labels": hints.mask_labels})
            classes = ", ".join(f"{index} for {label}" for index, label in enumerate(hints.mask_labels))
            model.output_description[MASK_OUTPUT_NAME] = f"{classes}, at the size of the first output"

    def load_artifact(self, path: Path, precision: Precision) -> LoadedArtifact:
        if CoreMLRunner.detect_backends():
            runner = CoreMLRunner(path)
            return LoadedArtifact([ArtifactExecutor(ExecutionMethod.NATIVE, runner.runtime, runner)])
        runtime = f"coremltools {import_coremltools().__version__}, in place of Core ML"
        from .evaluator import Evaluator, load_program

        evaluator = Evaluator(load_program(path))

        def evaluate_package(*inputs: np.ndarray) -> Arrays:
            outputs = evaluator(*map(convert_to_pixels if self._hints.image_input else np.atleast_1d, inputs))
            pairs = zip(outputs, self.info.outputs, strict=False)
            return [x.reshape(spec.shape).astype(spec.dtype) for x, spec in pairs]

        return LoadedArtifact([ArtifactExecutor(ExecutionMethod.EVALUATED, runtime, evaluate_package)])

    def get_min_runtime(self, path: Path) -> str:
        return f"iOS 17, macOS {MIN_MACOS_VERSION}"


def _save_reproducibly(model: Any, path: Path) -> None:
    """Save without a date, random identifiers or unordered maps, so that equal models give equal bytes."""
    model._mil_program = None  # Otherwise the package gets a file of debug information.
    model.user_defined_metadata.pop("com.github.apple.coremltools.conversion_date", None)
    model.save(str(path))
    (spec_path,) = path.rglob("*.mlmodel")
    spec_path.write_bytes(model.get_spec().SerializeToString(deterministic=True))
    index = json.loads((path / "Manifest.json").read_bytes())
    items = index["itemInfoEntries"]
    identifiers = {key: str(uuid5(NAMESPACE_URL, item["path"])).upper() for key, item in items.items()}
    index["itemInfoEntries"] = {identifiers[key]: item for key, item in items.items()}
    index["rootModelIdentifier"] = identifiers[index["rootModelIdentifier"]]
    (path / "Manifest.json").write_text(json.dumps(index, indent=4, sort_keys=True), "utf-8")


WRITER = CoreMLWriter
