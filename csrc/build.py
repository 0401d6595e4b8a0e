"""Tells cffi how to compile the C files into `zmoe_lab.optim._native`. setup.py runs it."""

import sys
from pathlib import Path

from cffi import FFI

SOURCES = Path("csrc")  # setuptools wants paths relative to the project

ffi = FFI()
header = (SOURCES / "cpu_adam.h").read_text().splitlines()
ffi.cdef("\n".join(line for line in header if not line.startswith("#")))
ffi.set_source(
    "zmoe_lab.optim._native",
    '#include "cpu_adam.h"',
    sources=sorted(map(str, SOURCES.glob("*.c"))),
    depends=sorted(map(str, SOURCES.glob("*.h"))),
    include_dirs=[str(SOURCES)],
    libraries=["m", "dl", "pthread"] if sys.platform == "linux" else [],
    extra_compile_args=[
        "-O3",
        "-fno-math-errno",  # lets sqrtf be one instruction
        "-ffp-contract=off",  # no fused multiply-add, so every kernel gives the same bits
    ],
    optional=True,  # with no compiler the install goes on, and CPUAdam falls back to torch
)
