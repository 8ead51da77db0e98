"""Compiles a function to machine code with Numba."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

# Numba would keep a function's code after a change to one that it calls in another file.
_SOURCES = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = zlib.crc32(b"".join(source for source in _SOURCES if b"compiled import" in source))
# Without its runtime, Numba counts no references to arrays, which took nine tenths of a search.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


class _Cache(FunctionCache):
    """Numba's own, except that a full disk or a damaged file costs only the time to compile."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with suppress(Exception):
            found = super().load_overload(sig, target_context)
            # Two processes that save at once can leave the code for other types under this name.
            if found and found.signature.args == tuple(sig):
                return found
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


def compiled(function: Callable, inline: bool = False) -> Any:
    """Returns the function in a form that runs beside other threads.

    It cannot make arrays, and checks no index. Its code is kept on disk after its first use.
    """
    function.__qualname__ += f"_{_VERSION:08x}"  # which names the kept file
    result = numba.njit(function, forceinline=inline, **_OPTIONS)  # type: ignore[call-overload]
    with suppress(RuntimeError):  # neither this folder nor the user's cache can be written to
        result._cache = _Cache(function)
    return result


inlined = partial(compiled, inline=True)  # into each caller, which then takes longer to compile
