"""Calls to kernels that skip numba's look at the arguments' types, which can outlast the work."""

from typing import Any, cast

import numba

from ftrl_stream.jit import Function


def direct(kernel: Function, *sample: Any) -> Function:
    """`kernel`, compiled for arguments like `sample`. Arrays of any other type would be misread."""
    return cast(Function, cast(Any, kernel).compile(tuple(map(numba.typeof, sample))))
