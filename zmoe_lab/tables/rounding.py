"""How much error floating point can explain, so that no check calls rounding a fault."""

from dataclasses import dataclass

from zmoe_lab.tables.data import RunInfo

FLOAT32 = 2.0**-24


@dataclass(frozen=True)
class Rounding:
    relative: float  # the most that one rounding changes a normal number
    absolute: float  # the gap between the smallest numbers


_BY_DTYPE = {"bfloat16": Rounding(2.0**-8, 2.0**-126), "float16": Rounding(2.0**-11, 2.0**-24)}


def rounding(*dtypes: str) -> Rounding:
    """The coarsest of these types, and never finer than float32."""
    known = [_BY_DTYPE.get(name.removeprefix("torch."), Rounding(FLOAT32, 2.0**-126)) for name in dtypes]
    return Rounding(max(one.relative for one in known), max(one.absolute for one in known))


def gradient_rounding(info: RunInfo) -> Rounding:
    """For one operation on a gradient. In float32 that is generous: it allows for any order of sums."""
    coarsest = rounding(info.dtype, *info.gradient_dtypes.split(","))
    return Rounding(max(coarsest.relative, 2e-6), coarsest.absolute)


def norm_tolerance(info: RunInfo) -> float:
    """For a norm or a clip factor. A float32 sum of many squares drifts, and some engines keep 16 bits."""
    return max(1e-3, 2 * gradient_rounding(info).relative)
