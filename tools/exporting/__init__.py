"""Writing a model as ONNX or as a state dict: export.py."""
