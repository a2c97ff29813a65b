"""`python -m worldnets` is the `worldnets` command."""

from worldnets.run.cli import main

if __name__ == "__main__":
    main()
