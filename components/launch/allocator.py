"""Keeping freed memory for the next micro-batch, as torch does on a GPU."""

import ctypes
import functools
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@functools.cache
def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and every step would then fault them in again, page by page.

    This holds for the whole process. A user who has tuned malloc through its environment variables keeps that.
    """
    is_tuned = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
