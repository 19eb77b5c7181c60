"""How runtimes and libraries say that memory ran out."""

import re

# These are compiled at their first use, so that the first build does not wait for that.
_FAILURE = (
    r"out[ _-]?of[ _-]?(\w+ )?memory"
    r"|\b(?-i:OOM)\b"
    r"|\bMemoryError\b|std::bad_alloc"
    r"|_STATUS_\w*ALLOC(ATION)?_FAILED"  # cuBLAS, cuDNN, cuSOLVER and their HIP twins
    r"|(cuda|hip)ErrorMemoryAllocation"
    r"|ACL_ERROR_(RT_MEMORY_ALLOCATION|BAD_ALLOC)|\bEL0004\b"  # Ascend
    r"|RESOURCE_EXHAUSTED"  # XLA
    r"|(failed|unable) to allocate|cannot allocate memory"
    r"|(not enough|insufficient) (\w+ ){0,2}memory"
)
_SKIP = r"(?<!shared )\bmem(ory)?\b|\b(VRAM|HBM|OOM)\b|\d ?Gi?B\b"


def says_out_of_memory(text: str) -> bool:
    return bool(re.search(_FAILURE, text, re.IGNORECASE))


def skips_for_memory(reason: str) -> bool:
    """Many suites look at the free memory, and skip a large test."""
    return bool(re.search(_SKIP, reason, re.IGNORECASE)) or says_out_of_memory(reason)
