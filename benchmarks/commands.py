"""Run `worldnets fit` and `worldnets train` briefly on a device, with the flags for speed."""

import argparse
import importlib.util
import sys
import tempfile

from worldnets.run import cli

COMMANDS = [
    "fit two-rooms --frames 400 --updates 6",
    "train CartPole-v1 --steps 200 --episodes 2",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    if not all(map(importlib.util.find_spec, ("gymnasium", "PIL", "matplotlib"))):
        sys.exit("The commands need Gymnasium, Pillow and Matplotlib.")
    for command in COMMANDS:
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--device", device, "--logdir", folder, "--bfloat16", "--capture"]
            if status := cli.run([*command.split(), *flags]):
                sys.exit(status)


if __name__ == "__main__":
    main()
