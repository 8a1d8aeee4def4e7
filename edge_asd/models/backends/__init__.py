"""Inference backends: ONNX Runtime (CPU or CUDA) and TensorRT."""
