"""Choose the cases of a run, and apply the options that change them."""
