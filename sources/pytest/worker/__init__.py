"""npuflow's plugin for pytest. It runs in the user's Python, which may be 3.8 with pytest 7.

npuflow is not installed there, so these modules import only pytest, the standard library and each
other. Tests may replace any function of those, so what is used during a test is bound early.

Every process is one pytest session, in one of these roles:

- `main` is the user's own command, which prints and writes pytest's files. It either collects and
  runs the tests itself, or it is the controller of workers.
- `worker` runs tests for a controller, as a worker of xdist does.
- `aside` has no controller, and leaves no files. It lists tests, compiles them ahead, or checks
  one failure.
"""
