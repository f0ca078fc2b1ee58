"""A shipped file, one module or package a format: read, describe, tap and cut it. Nothing else parses one."""
