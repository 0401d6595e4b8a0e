"""Read the values of command-line options."""

import argparse
import re

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def size(text: str) -> int:
    """Bytes, from text such as 24GB, 1.5GiB or 2e6."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d{1,2})?) ?([a-z]*)", text.lower())
    if not match or match[2] not in _UNITS or (nbytes := float(match[1]) * _UNITS[match[2]]) < 1:
        raise argparse.ArgumentTypeError(f"must be a size such as 24GB, 80GiB or 500MB, not {text!r}")
    return round(nbytes)
