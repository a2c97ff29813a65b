from pathlib import Path

import numpy as np
import pytest
import torch


@pytest.fixture
def official():
    """Inputs and results of the official DreamerV3's functions."""
    with np.load(Path(__file__).parents[1] / "fixtures" / "dreamerv3_functions.npz") as file:
        return {name: torch.tensor(array) for name, array in file.items()}
