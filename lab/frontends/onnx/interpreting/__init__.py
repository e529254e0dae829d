"""Running an ONNX graph on torch, in float64 or in any arithmetic."""
