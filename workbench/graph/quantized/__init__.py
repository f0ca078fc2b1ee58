"""Graphs that round their weights or activations to integers."""
