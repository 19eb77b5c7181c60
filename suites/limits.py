"""How large a suite may be. Each limit is checked before the work that it bounds is done."""

MAX_FILE_BYTES = 128 * 2**20
MAX_DEPTH = 20
MAX_CASES = 1_000_000
MAX_EDGES = 2_000_000
MAX_NAME_CHARS = 1_000

# These two count what aliases, defaults and matrices stand for, not what is typed.
MAX_VALUES = 30_000_000
MAX_CHARS = 2**30
