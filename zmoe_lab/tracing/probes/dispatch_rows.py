"""Reduce what was read in one call of an MoE layer to a few rows of the `dispatches` table.

A token is known by its *key*, a hash of the columns that were read. Both sides work it out from the row that
they hold, so neither needs to know in which slot the token travelled. A row of zeros is an empty slot, and
has key 0. A vector is recorded as one number: a fixed weighted sum of those columns.

| `leg` | On the `layer` side | On the `expert` side |
|---|---|---|
| tokens | Per expert: how many tokens it was given, and a checksum of their keys | The same, of what came |
| weight | Per sampled token and expert: the router's weight | |
| output | Per sampled token: the layer's output | Per sampled token: the result |
| output gradient | Per expert: a checksum of weight × the output's gradient | Of the result's gradient |
| input gradient | A checksum of the tokens' gradient | Of the gradient of the experts' inputs |
| detached | | Per expert whose input is outside the graph although the tokens are in it |

Each side samples the tokens with the smallest keys, so the two samples overlap with no communication. A
gradient's checksum takes each token with a sign from its key, so a gradient at the wrong token changes it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from zmoe_lab.tables.rounding import rounding
from zmoe_lab.tables.schema import dtype_name
from zmoe_lab.tracing.assembly.chunk import StepRows

SAMPLED_TOKENS = 4
PARTS = 4  # the input gradient has this many checksums, since a single wrong one may come close by chance
_MULTIPLIERS = pd.util.hash_array(np.arange(1, 33, dtype=np.uint64)) | np.uint64(1)  # one for each column
_WEIGHTS = 0.5 + 0.5 * (_MULTIPLIERS / 2.0**64)

AddRow = Callable[..., object]


@dataclass
class Reading:
    """Some columns of a tensor, and the same of its gradient in each backward pass."""

    values: Tensor
    in_graph: bool
    reached: bool = False  # backward came here, though maybe with no gradient
    gradients: list[Tensor] = field(default_factory=list)


@dataclass
class LayerCall:
    layer: str
    micro: int
    number: int  # counts the layer's calls in this micro-batch
    expert_ranks: tuple[int, ...]
    capacity: int | None
    choices_TK: Tensor
    weights_TK: Tensor
    kept_TK: Tensor
    tokens: Reading = field(init=False)
    output: Reading = field(init=False)
    router_input: Reading | None = None  # if given, the gradient of `tokens` has the router's in it
    inputs: dict[int, list[Reading]] = field(default_factory=dict)  # by local expert, one for each call
    results: dict[int, list[Reading]] = field(default_factory=dict)
    passes: dict[int, bool] = field(default_factory=dict)  # each backward pass, and whether it ended


def write_call(call: LayerCall, rows: StepRows) -> None:
    inputs = [reading for readings in call.inputs.values() for reading in readings]
    results = [reading for readings in call.results.values() for reading in readings]
    if [one.values.shape for one in inputs] != [one.values.shape for one in results]:
        return
    # Under autocast the tokens may be rounded on their way, so take their keys as the experts get them.
    tokens = _numbers(call.tokens.values.to(inputs[0].values.dtype))
    weights = _numbers(call.weights_TK)
    if not (np.isfinite(tokens).all() and np.isfinite(weights).all()):
        return  # a dispatcher that multiplies by a mask spreads one NaN to all tokens
    dtypes = (dtype_name(one.values.dtype) for one in (call.tokens, call.output, *inputs, *results))
    coarsest = max(dtypes, key=lambda name: (rounding(name).relative, name))
    add = partial(
        rows.add, "dispatches", micro=call.micro, layer=call.layer, call=call.number,
        peer=call.expert_ranks[0], dtype=coarsest, expert=-1,
    )  # fmt: skip
    # A gradient that is missing after a whole backward pass is zero. In any other case it is unknown.
    backward = call.output.reached and all(call.passes.values())
    _layer_side(call, _keys(tokens), weights, coarsest, backward, partial(add, side="layer"))
    _expert_side(call, coarsest, backward, partial(add, side="expert"))


def _layer_side(
    call: LayerCall, keys: np.ndarray, weights_TK: np.ndarray, dtype: str, backward: bool, add: AddRow
) -> None:
    choices_TK = call.choices_TK.cpu().numpy()
    token, k = np.nonzero(call.kept_TK.cpu().numpy())
    # A weight below the smallest normal number of its type is rounded as coarsely as that number.
    sizes_TK = np.maximum(np.abs(weights_TK), rounding(dtype).absolute / rounding(dtype).relative)
    gradient, gradient_size = _gradient([call.output])
    sampled = _smallest(keys, SAMPLED_TOKENS)
    is_sampled = (keys > 0) & (keys <= sampled.max(initial=0))
    chosen = choices_TK[token, k]
    for expert in range(len(call.expert_ranks)):
        own = np.flatnonzero(chosen == expert)[: call.capacity]  # a gate may keep more than there is room for
        sent = token[own]
        weights, sizes = weights_TK[sent, k[own]], sizes_TK[sent, k[own]]
        add(leg="tokens", expert=expert, **_tally(keys[sent]))
        for key in set(keys[sent[is_sampled[sent]]].tolist()):
            same = keys[sent] == key
            add(leg="weight", expert=expert, key=key, value=_sum(weights[same]), size=_sum(sizes[same]))
        if backward:
            checksum = _checksum(keys[sent], weights * gradient[sent], sizes * gradient_size[sent])
            add(leg="output gradient", expert=expert, **checksum)

    output = _numbers(call.output.values)
    for key in sampled.tolist():
        values, sizes = _project(output[keys == key])
        add(leg="output", key=key, value=_sum(values), size=_sum(sizes))
    if backward and call.tokens.in_graph:
        values, sizes = _gradient([call.tokens])
        if call.router_input is not None:
            router, router_size = _gradient([call.router_input])
            values, sizes = values - router, sizes + router_size
        _input_gradient(keys, values, sizes, add)


def _expert_side(call: LayerCall, dtype: str, backward: bool, add: AddRow) -> None:
    # Twice as many as the layer's sample is expected to bring, so that most of its tokens are among them.
    most = max(2, math.ceil(2 * SAMPLED_TOKENS * call.choices_TK.shape[1] / len(call.inputs)))
    every_key = []
    for expert, inputs in call.inputs.items():
        results = call.results[expert]
        keys = _keys(np.concatenate([_numbers(one.values) for one in inputs]))
        every_key.append(keys)
        add(leg="tokens", expert=expert, **_tally(keys))
        values, sizes = _project(np.concatenate([_numbers(one.values) for one in results]))
        for key in _smallest(keys, most).tolist():
            same = keys == key
            found, size = values[same].tolist(), max(sizes[same].tolist())
            # Equal tokens get different results under dropout, and then nothing says which is whose.
            if max(found) - min(found) <= rounding(dtype).relative * size:
                add(leg="output", expert=expert, key=key, value=found[0], size=size)
        if backward and all(one.in_graph for one in results):
            add(leg="output gradient", expert=expert, **_checksum(keys, *_gradient(results)))
        if call.tokens.in_graph and keys.any() and not any(one.in_graph for one in inputs):
            add(leg="detached", expert=expert)

    inputs = [reading for readings in call.inputs.values() for reading in readings]
    if backward and all(one.reached or not len(one.values) for one in inputs):
        _input_gradient(np.concatenate(every_key), *_gradient(inputs), add)


def _input_gradient(keys: np.ndarray, values: np.ndarray, sizes: np.ndarray, add: AddRow) -> None:
    parts = keys // 2 % PARTS  # the lowest bit gives the sign
    for part in range(PARTS):
        own = parts == part
        add(leg="input gradient", key=part, **_checksum(keys[own], values[own], sizes[own]))


def _numbers(tensor: Tensor) -> np.ndarray:
    return tensor.to("cpu", torch.float64).numpy()


def _sum(values: np.ndarray) -> float:
    return float(values.sum())


def _keys(rows: np.ndarray) -> np.ndarray:
    """52 bits for each row, which a float holds exactly. Adding 0 turns -0 into 0."""
    bits = (rows + 0.0).astype(np.float32).view(np.uint32).astype(np.uint64)
    return (pd.util.hash_array(bits @ _MULTIPLIERS[: rows.shape[1]]) >> np.uint64(12)).astype(np.int64)


def _smallest(keys: np.ndarray, count: int) -> np.ndarray:
    return np.sort(pd.unique(keys[keys > 0]))[:count]


def _tally(keys: np.ndarray) -> dict[str, int]:
    """The checksum takes 24 bits of each key, so that sums over ranks stay exact."""
    return {"value": int(np.count_nonzero(keys)), "key": int((keys % 2**24).sum())}


def _project(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row as one number, and the size to which that number's rounding error is proportional."""
    weights = _WEIGHTS[: rows.shape[1]]
    return np.einsum("rc,c->r", rows, weights), np.einsum("rc,c->r", np.abs(rows), weights)


def _gradient(readings: list[Reading]) -> tuple[np.ndarray, np.ndarray]:
    """`_project` of the gradient of all these rows, summed over the backward passes."""
    parts = []
    for reading in readings:
        total = np.zeros((2, len(reading.values)))
        for gradient in reading.gradients:
            total += _project(_numbers(gradient))
        parts.append(total)
    values, sizes = np.concatenate(parts, axis=1)
    return values, sizes


def _checksum(keys: np.ndarray, values: np.ndarray, sizes: np.ndarray) -> dict[str, float]:
    """The signs are as good as random, so the rounding errors of different keys add up in squares."""
    real = keys > 0
    keys, values, sizes = keys[real], values[real], sizes[real]
    by_key = np.bincount(pd.factorize(keys)[0], sizes)
    return {"value": _sum((keys % 2 * 2 - 1) * values), "size": math.sqrt(_sum(by_key**2))}
