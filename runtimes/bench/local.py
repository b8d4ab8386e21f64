"""The harness for this machine."""

from functools import partial
from typing import Any

from ..runner import Backend
from ..utils.isolation import WorkerTimeoutError, run_in_worker
from .artifacts import BenchmarkArtifact
from .cases import Case, CaseTimeoutError
from .machine import describe_machine
from .results import TORCH_RUNTIME
from .worker import measure_case

# TensorRT can take many minutes to build an engine on a Jetson.
DEFAULT_TIMEOUT_S = 1200.0


class LocalHarness:
    """Measures each case in a new process, which isolates its memory use and any crash."""

    def __init__(self, timeout_s: float | None = None) -> None:
        self.device = describe_machine()
        self._timeout_s = timeout_s or DEFAULT_TIMEOUT_S

    def list_backends(self, artifact: BenchmarkArtifact) -> list[Backend]:
        backends = artifact.runner_class.list_file_backends(artifact.path)
        # A checkpoint is a reference point, so one row on its fastest backend is enough.
        return backends[-1:] if artifact.runtime == TORCH_RUNTIME else backends

    def measure_case(self, case: Case) -> dict[str, Any]:
        limit_s = self._timeout_s + 3 * case.seconds + case.sustained_s
        try:
            return run_in_worker(partial(measure_case, case), name="The runtime", timeout_s=limit_s)
        except WorkerTimeoutError:
            raise CaseTimeoutError(limit_s) from None
