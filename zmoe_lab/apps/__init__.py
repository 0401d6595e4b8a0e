"""Tools made of everything else: the planner and the playground.

The planner is `planner`, with `parameter_counts` for its input and `plans` and `plan_figure` for its result.
The playground is `knobs`, which trains a `playground_run` on each change.

Nothing is imported here, because the playground's ranks load `playground_run` and do not need matplotlib.
"""
