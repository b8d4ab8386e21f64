"""Train Mamba vision models and take them to phones and edge devices."""

import os

__version__ = "0.1.0"

# ONNX Runtime's builds otherwise send usage events and a device identifier to their vendor.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
