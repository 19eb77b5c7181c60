"""The process that searches for a plan: a pickled planner comes in, and its plan goes out."""

import gc
import os
import pickle
import sys

_NICENESS = 5  # builds come first, but must not starve the search: batched tasks wait for it

if __name__ == "__main__":
    os.nice(_NICENESS)
    gc.set_threshold(100_000)  # simulations make many objects, and few cycles
    pickle.dump(pickle.load(sys.stdin.buffer).prediction(), sys.stdout.buffer)
