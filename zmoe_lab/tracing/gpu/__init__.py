"""The parts of `gpu_times`, which runs `torch.profiler` inside a job that does not know of it.

`session` is one run of the profiler, and `rows` adds what it saw to a step. `other_profilers` says when the
job wants the profiler for itself, and `timer` lets the tracer stop it between two of its hooks.
"""
