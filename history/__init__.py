"""What earlier runs teach: timings, trends and baselines."""
