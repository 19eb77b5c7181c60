"""The pytest plugin of a worker. It runs in the user's Python, which may be 3.8 with pytest 7.

npuflow is not installed there, so these modules import only pytest, the standard library and each
other. Tests may replace any function of those, so what is used during a test is bound early.
"""
