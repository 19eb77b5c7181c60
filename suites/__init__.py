"""The case model, and the selection of cases."""
