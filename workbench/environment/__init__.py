"""The facts about a machine, and their redaction."""
