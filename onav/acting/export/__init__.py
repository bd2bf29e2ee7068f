"""A policy as an ONNX graph, with an agent that runs it without torch."""
