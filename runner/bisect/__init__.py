"""Find the commit that broke a case."""
