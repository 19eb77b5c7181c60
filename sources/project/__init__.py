"""A folder with a pytest configuration is a suite, with its settings in [tool.npuflow]."""
