"""Drawn photos, and an untrained model that segments red pixels as tongue."""

import numpy as np
from PIL import Image, ImageDraw

from tumamba.runtimes.bundle.manifest import METADATA_KEY, ModelInfo, TensorSpec, TongueSpec, to_json

SIZE = 128
INFO = ModelInfo(
    name="redness",
    task="tongue",
    parameters=4,
    inputs=[TensorSpec(name="image", shape=(1, 3, SIZE, SIZE))],
    outputs=[TensorSpec(name="logits", shape=(1, 1, SIZE, SIZE))],
    tongue=TongueSpec(input_size=SIZE, output_size=SIZE),
)
# For each EXIF orientation, the transform from upright to stored pixels, from the standard's table.
STORED_ORIENTATIONS = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


class RednessRunner:
    info, backend, runtime = INFO, "cpu", "numpy"

    def __call__(self, image):
        return [image[:, :1] - image[:, 1:2] - 60]


def save_redness_onnx(path):
    import onnx.parser

    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        redness (float[1,3,{SIZE},{SIZE}] image) => (float[1,1,{SIZE},{SIZE}] logits)
        <float[1,3,1,1] weight = {{1, -1, 0}}, float[1] bias = {{-60}}>
        {{ logits = Conv(image, weight, bias) }}""")
    onnx.helper.set_model_props(model, {METADATA_KEY: to_json(INFO).decode()})
    onnx.save(model, path)
    return path


def draw_photo(width=320, height=240, left=0.1):
    """An off-centre red ellipse on gray, and its mask."""
    shape = Image.new("1", (width, height))
    ImageDraw.Draw(shape).ellipse((left * width, 0.3 * height, (left + 0.5) * width, 0.9 * height), fill=1)
    photo = Image.new("RGB", shape.size, (110, 110, 120))
    photo.paste((200, 80, 90), mask=shape)
    return photo, np.array(shape)


def save_with_orientation(photo, path, orientation, **options):
    """Save as a phone does: transposed, with the orientation tag and a GPS position."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    exif[0x8825] = {1: "N", 2: (51.0, 30.0, 0.0)}
    Image.fromarray(STORED_ORIENTATIONS[orientation](np.asarray(photo))).save(
        path, exif=exif.tobytes(), **options
    )
    return path


def compute_iou(a, b):
    assert a.shape == b.shape
    return (a & b).sum() / (a | b).sum()
