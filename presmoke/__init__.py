"""The stand-in for presmoke: its flags, its host set-up and its output files."""
