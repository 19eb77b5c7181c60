"""The files that presmoke's callers read."""
