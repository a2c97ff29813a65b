"""What every `wn.Model` promises, as checks that you can run on a model of your own."""

from worldnets.testing.contract import CHECKS, check_model, random_batch, run_check

__all__ = ["CHECKS", "check_model", "random_batch", "run_check"]
