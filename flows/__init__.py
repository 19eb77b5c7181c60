"""Drive the dispatcher with real commands, on one host or on a fleet."""
