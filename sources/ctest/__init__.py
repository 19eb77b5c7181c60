"""Run the tests of a CTest tree as cases."""
