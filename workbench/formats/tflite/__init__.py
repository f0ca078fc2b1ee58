"""LiteRT's `.tflite`."""
