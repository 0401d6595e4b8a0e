"""Checks of the weights: that they move, match their fp32 masters, agree between ranks and stay pruned.

`common` compares the weights that the forward pass uses with the optimizer's masters.
"""
