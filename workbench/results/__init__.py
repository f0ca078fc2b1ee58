"""Findings, runs, errors, and the store that saves and opens them. Importing this loads no torch."""
