"""Reads a run's inner values, and holds each against its reference."""
