"""A source adapts one kind of engine to the recorder. Only it knows that engine's insides.

`base` says what a source must provide. `native` is the source for this package's engine, and `deepspeed` the
one for DeepSpeed's.
"""
