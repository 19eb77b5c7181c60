"""The command line: arguments in, Rich out."""
