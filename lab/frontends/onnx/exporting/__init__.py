"""Making ONNX files: export from torch, conversion and fault injection."""
