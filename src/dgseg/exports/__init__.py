"""Model exports: ONNX, INT8 quantisation, their runtimes, and `transformers`."""
