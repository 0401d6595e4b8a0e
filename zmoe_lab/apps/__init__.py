"""Tools made of everything else: the planner and the playground.

Nothing is imported here, because the playground's ranks load `trial` and must not pay for matplotlib.
"""
