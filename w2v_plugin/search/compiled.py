"""Compiles a function to machine code with Numba."""

from __future__ import annotations

import numba

# Such a function runs beside other threads. Its code is kept on disk, so only the first use waits.
compiled = numba.njit(cache=True, nogil=True)
