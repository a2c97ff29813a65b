"""`worldnets demo`, as a script. Its loop, to read and to copy, is in worldnets/run/loops.py."""

import sys

from worldnets.run.cli import main

if __name__ == "__main__":
    main(["demo", *sys.argv[1:]])
