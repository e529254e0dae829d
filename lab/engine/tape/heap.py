"""glibc keeps the pages of large freed blocks that lie between small live ones.

It seldom reuses them for torch's aligned tensors, so a loop over large ones can triple a peak.
"""

import ctypes
import mmap
import sys
from pathlib import Path

_PAGES = Path("/proc/self/statm")
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_LARGE = 2**18  # elements, below which work leaves too little behind to be worth a look
_SLACK = 2**26  # bytes; pages that are given back cost time when they are needed again
_least = 0  # that the process has held since the last release


def release_heap(elements: int) -> None:
    """After work on so many elements, give free pages back if the process has grown much."""
    global _least
    if elements < _LARGE or not _TRIM or not _PAGES.exists():
        return
    _least = min(_least, held := _held())
    if held - _least > _SLACK + _least // 32:
        _TRIM(ctypes.c_size_t(0))
        _least = _held()


def _held() -> int:
    """The bytes in memory that are not mapped from a file."""
    resident, shared = map(int, _PAGES.read_bytes().split()[1:3])
    return (resident - shared) * mmap.PAGESIZE
