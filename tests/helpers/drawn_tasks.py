"""NumPy models for each task, and in-process commands that run them."""

import contextlib
import json
from unittest import mock

import numpy as np
from typer.testing import CliRunner

from tumamba.cli import app
from tumamba.runtimes.bundle.manifest import ModelInfo, Preprocessing, TensorSpec
from tumamba.runtimes.runner import Runner


class FunctionModel(Runner):
    backend, runtime = "cpu", "numpy"

    def __init__(self, task, function, size=(32, 32), channel_count=3, labels=(), **preprocessing):
        shape = (1, channel_count, size[1], size[0])
        output = function(np.zeros(shape, np.float32))
        self.function = function
        self.info = ModelInfo(
            name="model",
            task=task,
            parameters=0,
            inputs=[TensorSpec(name="image", shape=shape)],
            outputs=[
                TensorSpec(
                    name="y", shape=output.shape, dtype="int64" if output.dtype.kind == "i" else "float32"
                )
            ],
            preprocessing=Preprocessing(**{"pixel_range": (0, 1)} | preprocessing),
            labels=list(labels),
        )

    def infer(self, inputs):
        return [self.function(*inputs)]


def run_command(model, *arguments):
    with contextlib.ExitStack() as stack:
        for module in ("predict", "evaluate"):
            stack.enter_context(mock.patch(f"tumamba.cli.{module}.open_model", return_value=model))
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def run_eval(model, *arguments):
    return json.loads(run_command(model, "eval", *arguments, "--json").stdout)
