"""A session has one output file. These marks say whom the bytes that follow are for."""

TO_TERMINAL = b"\x1b_npuT"
TO_LOG = b"\x1b_npuL"
TO_BOTH = b"\x1b_npuB"
"""What the tests print past pytest's capture. The file begins so."""
