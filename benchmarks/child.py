"""A contender's process: pickled work comes in on standard input, and JSON lines go out."""

import json
import os
import pickle
import sys

if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as results:
        os.dup2(2, 1)  # What a contender prints must not pass for a result.
        for record in pickle.load(sys.stdin.buffer)():
            print(json.dumps(record), file=results, flush=True)
