"""Turn a suite file, a presmoke tree, a pytest suite or a CTest tree into cases."""
