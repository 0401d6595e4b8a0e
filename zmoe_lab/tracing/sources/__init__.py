"""A source adapts one kind of engine to the recorder. Only it knows that engine's insides.

`Source` in the recorder says what one must provide. `native` is the source for this package's engine, and
`deepspeed` the one for DeepSpeed's.
"""
