"""Run the tests of a pytest suite as cases."""
