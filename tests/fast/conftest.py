import warnings
from dataclasses import dataclass

import pytest
import torch

import worldnets as wn
from tests.fast import emulation
from worldnets.kernels import native

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@dataclass
class Path:
    name: str
    device: str = "cpu"

    def __call__(self, module):
        wn.set_recompute(module, self.name == "recompute")
        return wn.accelerate(module.to(self.device), self.name not in ("default", "recompute"))


@pytest.fixture(
    params=["default", "recompute", "native", "graphs", pytest.param("cuda", marks=NEEDS_GPU)]
)
def path(request, monkeypatch):
    """Puts a module on one of the fast paths. Falling back from it fails the test."""
    if request.param == "native" and native.library() is None:
        pytest.skip("needs a C++ compiler")
    if request.param == "graphs":
        emulation.install(monkeypatch)
    if request.param == "native":  # compiling the acting step is slow, and has a test of its own
        monkeypatch.setattr(
            wn.world_model, "_compiled_step", wn.world_model._compiled_step.function
        )
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "wn.accelerate")
        yield Path(request.param, "cuda" if request.param == "cuda" else "cpu")
