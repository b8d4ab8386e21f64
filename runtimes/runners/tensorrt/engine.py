"""Build TensorRT engines from .trt.onnx files, and cache them. Supports 10.3 to 11, and TensorRT-RTX."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...bundle.manifest import compute_fingerprint
from ...errors import MissingExtraError, TumambaError
from ...utils.files import get_cache_directory, open_atomic

MIN_TENSORRT_VERSION = (10, 3)


class TensorRT:
    """An installed `tensorrt` or `tensorrt_rtx`. Only the second builds without a GPU."""

    def __init__(self, package: str) -> None:
        self.api: Any = import_module(package)
        self.is_rtx = package == "tensorrt_rtx"
        self.name = f"{package.replace('_', '-')} {self.api.__version__}"
        if not self.is_rtx and tuple(map(int, self.api.__version__.split(".")[:2])) < MIN_TENSORRT_VERSION:
            raise TumambaError(f"{self.name} is too old. Install 10.3 or later; on a Jetson, JetPack 6.1.")
        # TensorRT keeps the first logger that it is given for the life of the process.
        self._errors: list[str] = []
        self._logger = _create_error_logger(self.api, self._errors.append)

    def build(self, path: Path) -> bytes:
        """Build and serialize the engine for an ONNX file. Raises TumambaError if TensorRT rejects it."""
        api = self.api
        self._errors.clear()
        builder = api.Builder(self._logger)
        # The file's own types set the precision. This is the default in 11, and a flag in 10.
        network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = api.OnnxParser(network, self._logger)
        if not parser.parse(path.read_bytes()):
            error = parser.get_error(0)
            raise TumambaError(
                f"{self.name} rejects {error.node_operator() or 'the graph'} in {path.name}: "
                f"{' '.join(error.desc().split())}"
            )
        config = builder.create_builder_config()
        # TF32, the default, has 100 times the error that the file was verified to.
        config.clear_flag(api.BuilderFlag.TF32)
        return bytes(
            self._require_result(builder.build_serialized_network(network, config), f"build {path.name}")
        )

    def create_context(self, path: Path, gpu: str) -> Any:
        """Create an execution context on the current GPU, named `gpu`. Builds the engine if not cached."""
        name = re.sub(r"[^\w.]+", "-", f"{gpu} {self.name} {compute_fingerprint(path)[1][:32]}.engine")
        cache_path, runtime = get_engine_cache_directory() / name, self.api.Runtime(self._logger)
        engine = None
        with suppress(OSError):
            engine = runtime.deserialize_cuda_engine(cache_path.read_bytes())
        if engine is None:
            plan = self.build(path)
            engine = self._require_result(runtime.deserialize_cuda_engine(plan), f"load {path.name} on {gpu}")
            _write_cache_entry(plan, cache_path)
        return self._require_result(engine.create_execution_context(), f"start {path.name} on {gpu}")

    def enqueue_inference(self, context: Any, stream: int) -> None:
        self._require_result(context.execute_async_v3(stream) or None, "run the engine")

    def _require_result(self, result: Any, action: str) -> Any:
        if result is None:
            cause = " ".join(self._errors[-1].split()) if self._errors else "no error was logged"
            raise TumambaError(f"{self.name} cannot {action}: {cause}")
        return result


def list_installed_packages() -> list[str]:
    """Return the installed TensorRT packages, preferred first."""
    return [package for package in ("tensorrt", "tensorrt_rtx") if find_spec(package)]


@cache
def open_tensorrt(package: str) -> TensorRT:
    """Import one of `list_installed_packages()`, once for the process."""
    try:
        return TensorRT(package)
    except (ImportError, OSError) as error:
        raise MissingExtraError(f"{package} does not load ({error}). TensorRT", "tensorrt") from error


def select_tensorrt(gpu: str | None) -> TensorRT | None:
    """Return the installed TensorRT that supports `gpu`, a result of `find_gpu`; None if there is none."""
    packages = list_installed_packages()
    if gpu is None or not packages:
        return None
    tensorrt, architecture = open_tensorrt(packages[0]), gpu.split()[-1].upper()
    # TensorRT-RTX does not support data-centre GPUs and Jetsons.
    return None if tensorrt.is_rtx and not hasattr(tensorrt.api.ComputeCapability, architecture) else tensorrt


def get_engine_cache_directory() -> Path:
    return get_cache_directory() / "engines"


def _write_cache_entry(plan: bytes, path: Path) -> None:
    # On a read-only or full disk, the next load builds the engine again.
    with suppress(OSError), open_atomic(path) as stream:
        stream.write(plan)


def _create_error_logger(api: Any, record: Callable[[str], None]) -> Any:
    class Logger(api.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(api.ILogger.ERROR):
                record(message)

    return Logger()
