"""Checks for lost time and memory. The results are still right, so these give warnings and notes."""
