"""The cases that come with the workbench, by name."""
