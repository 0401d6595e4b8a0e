"""A run as data: its schema, and its files."""

from zmoe_lab.tables.limits import TraceError

__all__ = ["TraceError"]
