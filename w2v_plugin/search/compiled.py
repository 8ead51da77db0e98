"""Compiles a function to machine code with Numba."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numba

# Numba would keep a function's code after a change to one that it calls in another file.
_SOURCES = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = zlib.crc32(b"".join(source for source in _SOURCES if b"compiled import" in source))
# Without its runtime, Numba counts no references to arrays, which took nine tenths of a search.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def compiled(function: Callable, inline: bool = False) -> Any:
    """Returns the function in a form that runs beside other threads.

    It cannot make arrays, and checks no index. Its code is kept on disk after its first use.
    """
    function.__qualname__ += f"_{_VERSION:08x}"  # which names the kept file
    jit = partial(numba.njit, function, forceinline=inline, **_OPTIONS)
    try:
        return jit(cache=True)
    except RuntimeError:  # neither this folder nor the user's cache can be written to
        return jit()


inlined = partial(compiled, inline=True)  # into each caller, which then takes longer to compile
