"""ONNX graphs: export, ONNX Runtime sessions, an interpreter on torch, and node-by-node checks."""
