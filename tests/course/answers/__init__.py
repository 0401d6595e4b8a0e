"""Students' answers. `WRONG` pairs each with words from its hint, and `RIGHT` are unlike the solution."""

from tests.course.answers import engine_parts, from_scratch, plain_numbers, tensors

_MODULES = (plain_numbers, tensors, engine_parts, from_scratch)
WRONG = {name: rows for module in _MODULES for name, rows in module.WRONG.items()}
RIGHT = {name: rows for module in _MODULES for name, rows in module.RIGHT.items()}
