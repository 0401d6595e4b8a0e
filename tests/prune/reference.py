"""Pruning done plainly, on whole tensors and one tile at a time. It imports nothing from zmoe_lab."""

import itertools
import math

import numpy as np


def tiles_of(shape, inputs_first, pattern):
    """Each tile as the list of its indices, in the order of the tiles' first elements in memory."""
    outputs, inputs = 1, 1
    if "x" in pattern:
        outputs, inputs = map(int, pattern.split("x"))
    elif ":" in pattern:
        inputs = int(pattern.split(":")[1])
    height, width = (inputs, outputs) if inputs_first else (outputs, inputs)
    corners = itertools.product(range(0, shape[0], height), range(0, shape[1], width), *map(range, shape[2:]))
    return [
        [(row + down, column + across, *kernel) for down in range(height) for across in range(width)]
        for row, column, *kernel in corners
    ]


def masks(scores, inputs_first, sparsity, pattern, scope, earlier=None):
    """`scores` maps names to arrays, in the order that breaks ties. True means pruned."""
    kept, size = map(int, pattern.split(":")) if ":" in pattern else (0, 1)
    pruned = {n: np.zeros(s.shape, bool) if earlier is None else earlier[n].copy() for n, s in scores.items()}
    for pool in [list(scores)] if scope == "global" else [[name] for name in scores]:
        candidates = []
        for name in pool:
            score, gone = scores[name], pruned[name]
            for tile in tiles_of(score.shape, name in inputs_first, pattern):
                going = sorted(tile, key=lambda index: (not gone[index], score[index]))[: len(tile) - kept]
                alive = [float(score[index]) for index in going if not gone[index]]
                candidates.append((bool(alive), math.fsum(alive), name, going))
        candidates.sort(key=lambda candidate: candidate[:2])
        for *_, name, going in candidates[: round(len(candidates) * sparsity / (1 - kept / size))]:
            for index in going:
                pruned[name][index] = True
    return pruned
