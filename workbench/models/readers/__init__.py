"""Whole models, from ncnn's and ONNX's files."""
