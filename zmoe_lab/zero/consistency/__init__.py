"""Keeps the ranks in step when their graphs differ, or when the user changes the model."""
