"""Checks of the optimizer step: the norm, clipping, overflow, the optimizer's settings and its update rule.

They take the reduced gradient as given. `common` works out which norm the engine used, and `adam`
has Adam's rule.
"""
