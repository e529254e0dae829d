"""ONNX graphs as candidates, node by node."""
