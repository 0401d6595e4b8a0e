"""Readers for single values. Each returns the clean value, or raises ValueError saying what would work.

They do not use pydantic, which takes true for the number 1, refuses "5e8" for a whole number, and words its
errors differently: correcting that takes more code than it saves.
"""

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


def _number(expected: str, accepts: Callable[[float], bool], convert: type = float) -> Reader:
    """A reader of finite numbers. It takes 5e8 and "500" too."""

    def read(value: Any) -> Any:
        number = _to_float(value)
        if not (math.isfinite(number) and accepts(number)):
            raise _expected(expected, value)
        return convert(number)

    return read


non_negative = _number("a number of 0 or more", lambda x: x >= 0)
positive = _number("a number above 0", lambda x: x > 0)


def integer(least: int, most: float = math.inf) -> Reader:
    bounds = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
    return _number(f"a whole number {bounds}", lambda x: x.is_integer() and least <= x <= most, int)


def size(least: int) -> Reader:
    """A number of elements. People compute these, as in 0.9 * hidden², so a fraction is dropped."""
    return _number(f"a number of elements, {least} or more, such as 5e8", lambda x: x >= least, int)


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
    """The value as a float, or NaN if it is not a number."""
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return float(value)
    return math.nan


def _expected(what: str, value: Any) -> ValueError:
    return ValueError(f"must be {what}, not {reprlib.repr(value)}")
