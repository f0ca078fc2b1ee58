"""Markdown, HTML and JSON from saved results."""
