"""The operators of `ai.onnx.ml`, which scikit-learn's models are exported as."""
