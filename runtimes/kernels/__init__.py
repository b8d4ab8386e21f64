"""Find and check the fused scan's ONNX Runtime library, which the package's build compiles."""
