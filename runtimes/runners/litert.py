"""Run .tflite files on ai-edge-litert or tflite-runtime."""

import ctypes
import math
import re
import struct
import threading
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from ..bundle.manifest import METADATA_KEY, ModelInfo, TensorSpec, parse_versioned
from ..errors import TumambaError, format_parameter
from ..kernels.library import get_kernel_library_path
from ..runner import CPU_BACKEND, Backend, Runner
from ..utils.process import count_usable_cores
from ..utils.streams import redirect_output, suppress_output

PACKAGES = ("ai_edge_litert", "tflite_runtime")
GPU_BACKEND = Backend("gpu")
GPU_FP16_BACKEND = Backend("gpu_fp16", computes_fp16=True)
"""The default of phone GPUs."""
MAX_DEFAULT_THREADS = 4
DELEGATE_METADATA_KEY = "tumamba_delegate"
# Only the log names a rejected op. After a validation error the model still loads, and outputs zeros.
GPU_ERROR_PATTERN = re.compile(r"(?:not supported by GPU delegate:\n|Validation error: )(.+)")
# LiteRT's C++ logs to both standard streams while it loads. Redirecting them affects every thread.
_redirect_lock = threading.RLock()


def _find_package() -> str | None:
    return next(filter(find_spec, PACKAGES), None)


class LiteRTRunner(Runner):
    """Runs a .tflite artifact.

    Args:
        path: The file.
        threads: The CPU's thread count. The default is the number of cores, up to 4.
        backend: `cpu` (the default), `gpu` or `gpu_fp16`.
    """

    install_hint = "pip install ai-edge-litert"

    def __init__(self, path: Path, threads: int | None = None, backend: str | None = None) -> None:
        if (package := _find_package()) is None:
            raise TumambaError(f"Running {path} needs a LiteRT runtime. Run: {self.install_hint}")
        is_cpu = backend in (None, CPU_BACKEND.name)
        # Detecting the other backends starts the GPU driver.
        self.backend = CPU_BACKEND.name if is_cpu else self.select_backend(backend).name
        content = Path(path).read_bytes()
        self.info = parse_versioned(ModelInfo, read_metadata(content, METADATA_KEY), path)
        self.runtime = f"{package.replace('_', '-')} {import_module(package).__version__}"
        self._inference_lock = threading.Lock()
        cause = ""
        with _redirect_lock, TemporaryFile(buffering=0) as log, redirect_output(log):
            try:
                if is_cpu:
                    self._model = CpuInterpreter(content, threads)
                else:
                    self._model = _GpuModel(content, self.info.outputs, backend == GPU_BACKEND.name)
            except (RuntimeError, ValueError) as error:
                cause = str(error).partition("\n")[0] or type(error).__name__
            log.seek(0)
            if gpu_error := GPU_ERROR_PATTERN.search(log.read().decode(errors="replace")):
                cause = gpu_error[1]
        if cause:
            hint = "Export it again." if is_cpu else "Use the cpu backend."
            raise TumambaError(f"{self.runtime} cannot load {path} ({cause}). {hint}")

    @classmethod
    def detect_backends(cls) -> list[Backend]:
        if _find_package() is None:
            return []
        return [CPU_BACKEND, GPU_BACKEND, GPU_FP16_BACKEND] if _detect_gpu() else [CPU_BACKEND]

    @classmethod
    def is_portable(cls, path: Path) -> bool:
        return not requires_delegate(path.read_bytes())

    @classmethod
    def list_file_backends(cls, path: Path) -> list[Backend]:
        backends = cls.detect_backends()
        return backends if cls.is_portable(path) else backends[:1]

    @classmethod
    def import_runtime(cls) -> None:
        import_module(f"{_find_package()}.interpreter")

    def infer(self, inputs: list[np.ndarray]) -> Sequence[np.ndarray]:
        arrays = [np.asarray(to_channels_last(x), order="C") for x in inputs]
        with self._inference_lock:
            outputs = self._model(arrays)
        return [x.transpose(0, 3, 1, 2) if x.ndim == 4 else x for x in outputs]


def to_channels_last(x: np.ndarray) -> np.ndarray:
    """Return an array of rank 4 in NHWC, and any other unchanged, as .tflite artifacts take them."""
    return x.transpose(0, 2, 3, 1) if x.ndim == 4 else x


def requires_delegate(content: bytes) -> bool:
    """Return whether a .tflite file's `content` has fused scans, which only the kernel library runs."""
    return bool(read_metadata(content, DELEGATE_METADATA_KEY))


def _load_scan_delegate(runtime: Any) -> Any:
    try:
        return runtime.load_delegate(str(get_kernel_library_path()))
    except ValueError as error:
        raise TumambaError(
            "The fused scan kernel needs AVX2 on x86-64. "
            f"Export the model without {format_parameter('lowering', 'fused')}."
        ) from error


class CpuInterpreter:
    """Runs any .tflite file on the CPU, on arrays in the file's own layout."""

    def __init__(self, content: bytes, threads: int | None) -> None:
        runtime = import_module(f"{_find_package()}.interpreter")
        delegates = [_load_scan_delegate(runtime)] if requires_delegate(content) else []
        threads = threads or min(MAX_DEFAULT_THREADS, count_usable_cores())
        self.interpreter = runtime.Interpreter(
            model_content=content, num_threads=threads, experimental_delegates=delegates
        )
        with _redirect_lock, suppress_output():
            self.interpreter.allocate_tensors()
        self.inputs = [detail["index"] for detail in self.interpreter.get_input_details()]
        self.outputs = [detail["index"] for detail in self.interpreter.get_output_details()]

    def __call__(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        for index, array in zip(self.inputs, arrays, strict=True):
            self.interpreter.set_tensor(index, array)
        self.interpreter.invoke()
        return [self.interpreter.get_tensor(index) for index in self.outputs]


class _GpuModel:
    """Runs a whole model on the GPU accelerator. There is no CPU fallback: an unsupported op is an error."""

    def __init__(self, content: bytes, output_specs: Sequence[TensorSpec], is_fp32: bool) -> None:
        from ai_edge_litert.compiled_model import CompiledModel, GpuOptions, HardwareAccelerator, Options

        options = Options(HardwareAccelerator.GPU, gpu_options=GpuOptions(enforce_f32=is_fp32))
        self.content, self.output_specs = content, output_specs  # The runtime does not copy the content.
        self.model = CompiledModel.from_buffer(content, environment=_get_environment(), options=options)
        self.inputs, self.outputs = self.model.create_input_buffers(0), self.model.create_output_buffers(0)

    def __call__(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        for buffer, array in zip(self.inputs, arrays, strict=True):
            buffer.write(array)
        self.model.run_by_index(0, self.inputs, self.outputs)
        outputs = []
        for buffer, spec in zip(self.outputs, self.output_specs, strict=True):
            shape = to_channels_last(np.broadcast_to(0, spec.shape)).shape
            outputs.append(buffer.read(math.prod(shape), np.dtype(spec.dtype).type).reshape(shape))
        return outputs


@cache
def _get_environment() -> Any:
    """Return the process's LiteRT environment. It is never freed, since its destructor logs."""
    import ai_edge_litert
    from ai_edge_litert.environment import Environment, EnvironmentOptions

    environment = Environment.create(options=EnvironmentOptions(runtime_path=ai_edge_litert.__path__[0]))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(environment))
    return environment


@cache
def _detect_gpu() -> bool:
    """Return whether the GPU accelerator computes a one-op model correctly. The runtime has no query."""
    if _find_package() != "ai_edge_litert":
        return False
    with _redirect_lock, suppress_output():
        try:
            model = _GpuModel(_create_doubling_model(), [TensorSpec(name="y", shape=(1, 4))], is_fp32=True)
            (doubled,) = model([np.ones((1, 4), np.float32)])
        except (ImportError, RuntimeError):
            return False
        del model  # Its destructor logs too.
    return bool((doubled == 2).all())


def _create_doubling_model() -> bytes:
    import flatbuffers

    schema: Any = import_module("ai_edge_litert.schema_py_generated")
    graph = schema.SubGraphT(
        tensors=[schema.TensorT(shape=[1, 4], name=name) for name in "xy"],
        inputs=[0],
        outputs=[1],
        operators=[schema.OperatorT(inputs=[0, 0], outputs=[1])],
    )
    add = schema.OperatorCodeT(builtinCode=schema.BuiltinOperator.ADD)
    model = schema.ModelT(version=3, operatorCodes=[add], subgraphs=[graph], buffers=[schema.BufferT()])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def read_metadata(content: bytes, name: str) -> bytes:
    """Read a metadata entry without the schema, which tflite-runtime does not ship.

    Args:
        content: A .tflite file's content.
        name: The entry's name.

    Returns:
        The entry's bytes, which are empty if it is missing or the file is corrupt.
    """

    def read_integer(offset: int, struct_format: str = "<I") -> int:
        return struct.unpack_from(struct_format, content, offset)[0]

    def locate_field(table: int, index: int) -> int:
        return table + read_integer(table - read_integer(table, "<i") + 4 + 2 * index, "<H")

    def dereference(offset: int) -> int:
        return offset + read_integer(offset)

    def iterate_tables(table: int, index: int) -> Iterator[int]:
        vector = dereference(locate_field(table, index))
        return (dereference(vector + 4 + 4 * element) for element in range(read_integer(vector)))

    def read_bytes(table: int, index: int) -> bytes:
        vector = dereference(locate_field(table, index))
        return content[vector + 4 : vector + 4 + read_integer(vector)]

    # In schema.fbs, Model's field 4 is buffers and 6 is metadata, whose entries hold a name and a buffer.
    try:
        for entry in iterate_tables(model := dereference(0), 6):
            if read_bytes(entry, 0) == name.encode():
                return read_bytes(list(iterate_tables(model, 4))[read_integer(locate_field(entry, 1))], 0)
    except (struct.error, IndexError):
        pass
    return b""
