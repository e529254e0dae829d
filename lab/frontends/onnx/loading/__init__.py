"""Reading an ONNX file, and checking or inventing its inputs."""
