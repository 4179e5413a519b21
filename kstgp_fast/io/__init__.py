"""Models on their way out and back: files, frozen copies and ONNX."""
