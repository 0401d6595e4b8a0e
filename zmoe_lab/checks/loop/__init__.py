"""Checks of what the user's own code feeds the engine: the data, the loss, and the graph between them.

These faults come before autograd has produced a gradient, so the other checks would find that gradient right.
"""
