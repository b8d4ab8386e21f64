"""Run a checkpoint in PyTorch, behind the same interface as an exported file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..runtimes.bundle.manifest import ModelInfo, TensorSpec, TongueSpec
from ..runtimes.runner import CPU_BACKEND, Backend, Runner
from ..scan.cuda import find_kernel
from .checkpoint import load_checkpoint
from .net import TongueNet


def get_model_info(net: TongueNet) -> ModelInfo:
    """Describe `net` as a bundle's manifest does."""
    size, output_size = net.config.size, net.config.output_size
    return ModelInfo(
        name=net.config.arch,
        task="tongue",
        parameters=sum(parameter.numel() for parameter in net.parameters()),
        inputs=[TensorSpec(name="image", shape=(1, 3, size, size))],
        outputs=[TensorSpec(name="logits", shape=(1, 1, output_size, output_size))],
        tongue=TongueSpec(input_size=size, output_size=output_size, fit=net.config.fit),
        training_digests=net.training_digests,
    )


class TorchRunner(Runner):
    """Runs a tongue model in fp32.

    Args:
        checkpoint: A checkpoint's path, or a network.
        threads: PyTorch's thread count, which applies to the whole process. None leaves it unchanged.
        backend: "cpu" (the default) or "cuda".
    """

    def __init__(
        self, checkpoint: str | Path | TongueNet, threads: int | None = None, backend: str | None = None
    ) -> None:
        self.backend = self.select_backend(backend).name
        if threads:
            torch.set_num_threads(threads)
        net = checkpoint if isinstance(checkpoint, TongueNet) else load_checkpoint(checkpoint)
        self.net = net.to(self.backend).eval()
        self.info = get_model_info(net)
        self.runtime = f"torch {torch.__version__}"

    @classmethod
    def detect_backends(cls) -> list[Backend]:
        return [CPU_BACKEND, Backend("cuda")] if torch.cuda.is_available() else [CPU_BACKEND]

    def infer(self, inputs: list[np.ndarray]) -> Sequence[np.ndarray]:
        image = torch.tensor(np.ascontiguousarray(inputs[0]), device=self.backend)
        # cuDNN rounds fp32 convolutions to TF32 by default.
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return [self.net(image).cpu().numpy()]

    def collect_diagnostics(self, inputs: Sequence[np.ndarray]) -> dict[str, Any]:
        if self.backend != "cuda":
            return {}
        return {"backend_used": f"cuda, {'with' if find_kernel() else 'without'} mamba-ssm's kernel"}
