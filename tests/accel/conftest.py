import warnings
from dataclasses import dataclass

import pytest
import torch

import worldnets as wn
from worldnets.accel import mlp, native
from worldnets.models.dreamer.fast import acting

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@dataclass
class Path:
    name: str

    @property
    def device(self):
        return "cuda" if self.name.startswith("cuda") else "cpu"

    @property
    def word(self):
        """What `wn.explain` calls it."""
        return {"recompute": "default", "cuda": "default", "cuda-compiled": "compiled"}.get(
            self.name, self.name
        )

    def __call__(self, module):
        wn.set_recompute(module, self.name == "recompute")
        return wn.accelerate(module.to(self.device), self.word != "default")


@pytest.fixture(autouse=True)
def small_mlps_have_twins(monkeypatch):
    monkeypatch.setattr(mlp, "LEAST_WORK", 0)


@pytest.fixture(params=["default", "recompute", "native", pytest.param("cuda", marks=NEEDS_GPU)])
def path(request, monkeypatch):
    """Puts a module on one of the fast paths. Compiling is slow, and has tests of its own."""
    if request.param == "native" and native.library() is None:
        pytest.skip("needs a C++ compiler")
    monkeypatch.setattr(acting._compiled_step, "_compiled", acting._compiled_step.function)
    monkeypatch.setattr(mlp, "LEAST_WORK", 0)  # other folders borrow this fixture alone
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "wn.accelerate")
        yield Path(request.param)
