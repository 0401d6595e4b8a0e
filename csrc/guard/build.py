"""Tells cffi how to compile the device guard into `zmoe_lab.device.lab._guard`. setup.py runs it."""

from pathlib import Path

from cffi import FFI

SOURCES = Path("csrc", "guard")

ffi = FFI()
header = (SOURCES / "guard.h").read_text().splitlines()
ffi.cdef("\n".join(line for line in header if not line.startswith("#")))
ffi.set_source(
    "zmoe_lab.device.lab._guard",
    '#include "guard.h"',
    sources=[str(SOURCES / "guard.c")],
    depends=[str(SOURCES / "guard.h")],
    include_dirs=[str(SOURCES)],
    optional=True,  # with no compiler the install goes on: `lab` still works, and virtual CUDA is refused
)
