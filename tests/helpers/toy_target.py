"""The runner of a toy target, whose .toy file is a NumPy archive with one affine map."""

import numpy as np

from tumamba.runtimes.bundle.manifest import ModelInfo, parse_versioned
from tumamba.runtimes.runner import Runner


class ToyRunner(Runner):
    runtime = "toy runtime 1"

    def __init__(self, path, threads=None, backend=None):
        super().__init__(path, threads, backend)
        with np.load(path) as archive:
            self.weight, self.bias = archive["weight"], archive["bias"]
            self.info = parse_versioned(ModelInfo, archive["info"].item(), path)

    def infer(self, inputs):
        return [inputs[0] @ self.weight + self.bias]
