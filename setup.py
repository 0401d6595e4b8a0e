"""Compiles CPUAdam and the device guard. Everything else about the package is in pyproject.toml."""

from setuptools import setup

setup(
    cffi_modules=["csrc/build.py:ffi", "csrc/guard/build.py:ffi"],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},  # one wheel serves every later Python
)
