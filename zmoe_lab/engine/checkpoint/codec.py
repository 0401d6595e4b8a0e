"""Python values as JSON plus named tensors. Unlike pickle, decoding can only ever build plain data.

JSON's own values stand for themselves. Any other is an object with one key, its type: {"tuple": [1, 2]}.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from zmoe_lab.engine.checkpoint.manifest import MAX_NESTING, CheckpointError

_COLLECTIONS = {"tuple": tuple, "set": set}


def encode(value: Any, tensors: dict[str, Tensor], path: str = "", depth: int = 0) -> Any:
    """The JSON form of `value`. Host copies of its tensors are added to `tensors`."""
    if depth > MAX_NESTING:
        raise CheckpointError(f"{path[:80]} nests deeper than the limit of {MAX_NESTING} levels.")

    def inner(item: Any, key: object) -> Any:
        return encode(item, tensors, f"{path}[{key!r}]" if path else str(key), depth + 1)

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, Tensor | np.ndarray):
        key = f"value/{len(tensors)}"
        tensors[key] = _storable(value, path)
        return {"tensor" if isinstance(value, Tensor) else "array": key}
    if isinstance(value, Mapping):
        pairs = [[inner(key, key), inner(item, key)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple | set):
        items = [inner(item, index) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple" if isinstance(value, tuple) else "set": items}
    raise CheckpointError(
        f"{path} is a {type(value).__name__}, which only pickle could store. A checkpoint takes numbers, "
        "strings, bytes, tensors and arrays, and lists, tuples, sets and dicts of them."
    )


def _storable(value: Tensor | np.ndarray, path: str) -> Tensor:
    try:
        tensor = value.detach() if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        safetensors.torch.save({"": torch.empty(0, dtype=tensor.dtype, device="cpu")})  # tests the dtype
    except (TypeError, KeyError):
        raise CheckpointError(f"{path} holds {value.dtype} values, which safetensors cannot store.") from None
    if tensor.layout != torch.strided:
        raise CheckpointError(f"{path} is sparse, and safetensors stores only dense tensors.")
    return tensor.to("cpu", copy=True).contiguous()


def decode(value: Any, tensor_named: Callable[[str], Tensor], depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise ValueError(f"its state nests deeper than the limit of {MAX_NESTING} levels")

    def inner(item: Any) -> Any:
        return decode(item, tensor_named, depth + 1)

    if isinstance(value, list):
        return [inner(item) for item in value]
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    match kind:
        case "float":
            return float(content)
        case "bytes":
            return bytes.fromhex(content)
        case "tensor":
            return tensor_named(content)
        case "array":
            return tensor_named(content).numpy()
        case "tuple" | "set":
            return _COLLECTIONS[kind](inner(item) for item in content)
        case "dict" | "counter":
            entries = {inner(key): inner(item) for key, item in content}
            return Counter(entries) if kind == "counter" else entries
    raise ValueError(f"its state holds a value of the unknown type {kind!r}")
