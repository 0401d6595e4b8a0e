"""Checks of the gradient, from autograd to its sum over micro-batches and ranks.

They ask whether the gradient that reaches the optimizer is the one that the model and the data call for.
`common` compares the two and fits the factor between them.
"""
