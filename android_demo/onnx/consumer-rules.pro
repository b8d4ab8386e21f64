# ONNX Runtime's native code looks these up by name, and its AAR keeps only the telemetry classes.
-keep class ai.onnxruntime.** { *; }
