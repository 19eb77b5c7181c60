"""The parts of a fleet: its hosts, its plan, its monitor and the transfer of results."""
