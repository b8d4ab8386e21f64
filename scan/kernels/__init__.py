"""The generator of the fused kernels, and their ONNX Runtime and LiteRT bindings.

The package's build runs this subpackage without torch, so it imports nothing else from tumamba.
"""
