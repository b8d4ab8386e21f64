"""A small real bundle, written without torch: one strided convolution that labels red pixels as tongue."""

import numpy as np
import pytest
from msgspec import structs

from tumamba.runtimes.bundle.manifest import (
    MANIFEST_NAME,
    METADATA_KEY,
    Artifact,
    Check,
    Manifest,
    ModelInfo,
    ScanCheck,
    TensorSpec,
    TongueSpec,
    Verification,
    compute_fingerprint,
    to_json,
)
from tumamba.runtimes.runner import get_target

INPUT_SIZE, OUTPUT_SIZE = 64, 16
WEIGHTS = np.array([1, -0.5, -0.75], np.float32) / 255


def create_model_info(name):
    return ModelInfo(
        name=name,
        task="tongue",
        parameters=3,
        inputs=[TensorSpec(name="image", shape=(1, 3, INPUT_SIZE, INPUT_SIZE))],
        outputs=[TensorSpec(name="logits", shape=(1, 1, OUTPUT_SIZE, OUTPUT_SIZE))],
        tongue=TongueSpec(input_size=INPUT_SIZE, output_size=OUTPUT_SIZE),
    )


def write_onnx(path, info, weights):
    onnx = pytest.importorskip("onnx", reason="the device install cannot write ONNX")
    graph = onnx.parser.parse_graph(
        f"red (float[1,3,{INPUT_SIZE},{INPUT_SIZE}] image) => "
        f"(float[1,1,{OUTPUT_SIZE},{OUTPUT_SIZE}] logits) "
        "{ logits = Conv<strides=[4,4]>(image, weights) }"
    )
    graph.initializer.append(onnx.numpy_helper.from_array(weights.reshape(1, 3, 1, 1), "weights"))
    model = onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 17)])
    onnx.helper.set_model_props(model, {METADATA_KEY: to_json(info).decode()})
    onnx.save(model, path)


def write_tflite(path, info, weights):
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated", reason="needs the litert extra")
    import flatbuffers

    def create_table(kind, **fields):
        table = getattr(schema, f"{kind}T")()
        vars(table).update(fields)
        return table

    contents = [b"", weights.tobytes(), bytes(4), to_json(info)]
    tensors = [
        ("image", [1, INPUT_SIZE, INPUT_SIZE, 3], 0),
        ("weights", [1, 1, 1, 3], 1),
        ("bias", [1], 2),
        ("logits", [1, OUTPUT_SIZE, OUTPUT_SIZE, 1], 0),
    ]
    convolution = create_table(
        "Operator",
        inputs=[0, 1, 2],
        outputs=[3],
        builtinOptionsType=schema.BuiltinOptions.Conv2DOptions,
        builtinOptions=create_table("Conv2DOptions", padding=schema.Padding.VALID, strideW=4, strideH=4),
    )
    graph = create_table(
        "SubGraph",
        tensors=[
            create_table("Tensor", name=name, shape=shape, buffer=buffer) for name, shape, buffer in tensors
        ],
        inputs=[0],
        outputs=[3],
        operators=[convolution],
    )
    signature = create_table(
        "SignatureDef",
        signatureKey="serving_default",
        inputs=[create_table("TensorMap", name="image", tensorIndex=0)],
        outputs=[create_table("TensorMap", name="logits", tensorIndex=3)],
    )
    code = schema.BuiltinOperator.CONV_2D
    model = create_table(
        "Model",
        version=3,
        operatorCodes=[create_table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code)],
        subgraphs=[graph],
        buffers=[create_table("Buffer", data=list(content) or None) for content in contents],
        metadata=[create_table("Metadata", name=METADATA_KEY, buffer=3)],
        signatureDefs=[signature],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    path.write_bytes(builder.Output())


def write_bundle(directory, files=("model.fp32.onnx",), name="red", wrong=(), gain=1.01, tolerance=1e-4):
    """Write a bundle. The files in `wrong` are listed as verified, but their weights are scaled by `gain`."""
    directory.mkdir(exist_ok=True)
    info, artifacts = create_model_info(name), []
    image = np.random.default_rng(0).uniform(0, 255, info.inputs[0].shape).astype("<f4")
    image.tofile(directory / "input.bin")
    np.einsum("bchw,c->bhw", image[..., ::4, ::4], WEIGHTS).tofile(directory / "output.bin")
    for file in files:
        target = get_target(directory / file)
        write = write_tflite if target.name == "litert" else write_onnx
        write(directory / file, info, WEIGHTS * np.float32(gain if file in wrong else 1))
        size, sha256 = compute_fingerprint(directory / file)
        scan = ScanCheck(module=f"{name}.scan", shape=(1, 4, 8, 64, 4), lowering="chunked", error=3e-7)
        artifact = Artifact(
            file=file,
            target=target.name,
            precision=file.split(".")[1],
            layout=target.layout,
            size_bytes=size,
            sha256=sha256,
            min_runtime="any",
            tolerance=tolerance,
            latency={"runs": 10, "p50_ms": 1.0, "p90_ms": 1.5, "p99_ms": 2.0},
            verification=Verification(
                method="run natively", runtime=target.name, oracle="reference loop", error=2e-7, scans=[scan]
            ),
        )
        artifacts.append(artifact)
    check = Check(inputs=["input.bin"], outputs=["output.bin"])
    manifest = Manifest(**structs.asdict(info), tumamba_version="0", check=check, artifacts=artifacts)
    (directory / MANIFEST_NAME).write_bytes(to_json(manifest))
    return directory
