"""Decide what starts where and when. Pure: no I/O, no clock, no Prefect."""
