"""Stage 3: the weights are sharded too, and gathered around each module call. Start with `model.py`."""
