"""`worldnets train`, as a script. Its loop, to read and to copy, is in worldnets/run/loops.py."""

import sys

from worldnets.run.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
