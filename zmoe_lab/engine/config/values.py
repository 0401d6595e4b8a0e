"""Readers for single values. Each returns the clean value, or raises ValueError saying what would work."""

import math
import numbers
import reprlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

Reader = Callable[[Any], Any]

_DTYPES = {
    torch.float32: ("fp32", "float32", "float"),
    torch.bfloat16: ("bf16", "bfloat16"),
    torch.float16: ("fp16", "float16", "half"),
}


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and _word(value) == "auto"


def boolean(value: Any) -> bool:
    word = _word(value)
    if word not in ("true", "false") and _to_float(value) not in (0, 1):
        raise _expected("true or false", value)
    return word == "true" or _to_float(value) == 1


def whole(least: int, most: float = math.inf) -> Reader:
    """Takes 5e8 and "500" too."""

    def read(value: Any) -> int:
        number = _to_float(value)
        if not (number.is_integer() and least <= number <= most):
            bounds = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
            raise _expected(f"a whole number {bounds}", value)
        return int(number)

    return read


def size(least: int) -> Reader:
    """A number of elements. People compute these, as in 0.9 * hidden², so a fraction is dropped."""

    def read(value: Any) -> int:
        number = _to_float(value)
        if not least <= number < math.inf:
            raise _expected(f"a number of elements, {least} or more, such as 5e8", value)
        return int(number)

    return read


def non_negative(value: Any) -> float:
    if not 0 <= _to_float(value) < math.inf:
        raise _expected("a number of 0 or more", value)
    return _to_float(value)


def positive(value: Any) -> float:
    if not 0 < _to_float(value) < math.inf:
        raise _expected("a number above 0", value)
    return _to_float(value)


def per_group(value: Any) -> float | list[float]:
    """One number, or one for each parameter group."""
    return [non_negative(x) for x in value] if isinstance(value, list | tuple) else non_negative(value)


def pair(value: Any) -> tuple[float, float]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise _expected("a list of two numbers", value)
    return non_negative(value[0]), non_negative(value[1])


def betas(value: Any) -> tuple[float, float]:
    with suppress(ValueError):
        if max(pair(value)) < 1:
            return pair(value)
    raise _expected("two numbers from 0 to below 1, such as [0.9, 0.999]", value)


def dtype(value: Any) -> torch.dtype:
    for candidate, names in _DTYPES.items():
        if _word(value).removeprefix("torch.") in names:
            return candidate
    raise _expected('"fp32", "bf16" or "fp16"', value)


def half_dtype(value: Any) -> torch.dtype:
    with suppress(ValueError):
        if dtype(value) != torch.float32:
            return dtype(value)
    raise _expected('"bf16" or "fp16"', value)


def one_of(*words: str) -> Reader:
    def read(value: Any) -> str:
        if _word(value) not in words:
            raise _expected(" or ".join(f'"{word}"' for word in words), value)
        return _word(value)

    return read


def offload_device(value: Any) -> str:
    if _word(value) == "nvme":
        raise ValueError('NVMe offload is not supported; "cpu" offloads to host memory')
    return one_of("cpu", "none")(value)


def _word(value: Any) -> str:
    return str(value).strip().lower() if isinstance(value, str | bool | torch.dtype) else ""


def _to_float(value: Any) -> float:
    """NaN, which fails every comparison, for whatever is not a number."""
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return float(value)
    return math.nan


def _expected(what: str, value: Any) -> ValueError:
    return ValueError(f"must be {what}, not {reprlib.repr(value)}")
