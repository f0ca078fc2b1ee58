"""ONNX's operators in torch. Each takes a node's inputs in order, and its attributes by keyword.

A form that one does not cover raises NotImplementedError, and an attribute that it does not know TypeError.
"""
