"""Start, log, time and end a command and all that it spawned."""
