"""Is `lab` right about a GPU? `expected` has its answers, which are held against both `lab` and CUDA.

The two never run in one process, and the machine with the GPU may have a torch on which `lab` cannot start.
"""
