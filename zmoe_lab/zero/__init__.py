"""ZeRO: cut the model's state into shards, and move what a rank needs when it needs it."""
