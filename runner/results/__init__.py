"""The results folder of a run, and the events that go into it."""
