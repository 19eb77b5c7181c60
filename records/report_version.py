"""The version of report.json, which `reports` writes and `timing_files` reads."""

REPORT_VERSION = 1
