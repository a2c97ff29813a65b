"""A config library's lists and dicts mean what Python's own do."""

import io

import numpy as np
import pytest
import torch
from torch import nn

import worldnets as wn
from worldnets.spaces import Discrete, Image, Schema, Vector

OmegaConf = pytest.importorskip("omegaconf").OmegaConf


def config(value):
    return OmegaConf.create(value, flags={"allow_objects": True})


@pytest.mark.parametrize("listed", [config, np.array, torch.tensor])
def test_a_list_of_kernels_has_one_for_each_layer(listed):
    net = wn.CNN(3, listed([16, 32]), kernel_size=listed([8, 4]), stride=listed([4, 2]))
    assert [(conv.kernel_size, conv.stride) for conv in net.model[::2]] == [
        ((8, 8), (4, 4)),
        ((4, 4), (2, 2)),
    ]


BUILDS = {
    "sides": lambda c: wn.DeCNN(3, [4, 5], kernel_size=c([[3, 5], [1, 2]]), padding=c([1, 0])),
    "layer_args": lambda c: wn.CNN(3, [4, 5], layer_args=c([{"kernel_size": 2}] * 2)),
    "classes": lambda c: wn.MLP(3, 2, c([4, 5]), activation=c([nn.Tanh, None])),
    "args": lambda c: wn.MLP(3, 2, [4, 5], None, nn.Dropout, c([{"p": 0.1}, {"p": 0.2}])),
    "no args": lambda c: wn.MLP(c([3, 2]), 2, [4, 5], norm_args=c([None, None]), flatten_dim=1),
    "one layer": lambda c: wn.create_layer_with_args(nn.MaxPool2d, c({"kernel_size": [2, 3]})),
    "spread": lambda c: wn.create_layers(nn.Dropout, c([{"p": 0.1}, None]), 2),
    "residual": lambda c: wn.ResidualCNN(3, 4, c([8, 9]), channels=c([2, 3])),
    "norm": lambda c: wn.RMSNorm(c([2, 3])),
    "encoder": lambda c: wn.MultiEncoder.from_space(Image(c([8, 8, 3])), mults=c([1, 2])),
    "specs": lambda c: (Vector(c([2]), low=c([0, 1])), Discrete(c([3, 4]), c([0, 1]))),
    "preset": lambda c: wn.presets.dreamer_v3("1m", mults=c([1, 2]), decoder_mults=c([3, 4])),
    "fields": lambda c: wn.presets.Config(**c({"deter": 8, "mults": [1, 2]})),
    "ValueNorm": lambda c: wn.ValueNorm(c([2, 3])),
    "ReturnNorm": lambda c: wn.ReturnNorm(percentiles=c([10, 90])),
    "Harmonizer": lambda c: (wn.Harmonizer(names=c({"a": 2})), wn.Harmonizer(names=c(["a"]))),
    "summary": lambda c: wn.summary(wn.BlockGRUCell(3, 8, 2), input_size=c([[2, 3], [2, 8]])),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", BUILDS)
def test_the_result_is_that_of_plain_containers(name):
    assert repr(BUILDS[name](config)) == repr(BUILDS[name](lambda value: value))


def test_a_space_may_be_nested_in_them():
    choice = pytest.importorskip("gymnasium").spaces.Discrete
    space = config({"arm": [choice(2), choice(3)]})
    assert Schema(space).leaves == {"arm/0": Discrete(2), "arm/1": Discrete(3)}


def test_an_optimisers_state_stays_safe_to_load():
    weights, file = [nn.Parameter(torch.ones(1)) for _ in range(2)], io.BytesIO()
    groups = [{"params": weights[0]}, {"params": weights[1], "betas": config([0.1, 0.2])}]
    torch.save(wn.LaProp(groups, betas=config([0.5, 0.6])).state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert [group["betas"] for group in saved["param_groups"]] == [(0.5, 0.6), (0.1, 0.2)]


@pytest.mark.slow
def test_a_preset_is_a_hyperparameter_that_lightning_logs_and_restores(tmp_path):
    pytest.importorskip("tensorboard")
    lightning = pytest.importorskip("lightning")

    class Learner(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters()
            self.model = wn.WorldModel(Vector(2), Discrete(3), config)

        def training_step(self, batch):
            return self.model(batch).loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    learner = Learner(preset := wn.presets.dreamer_v3("1m", deter=24))
    logger = lightning.pytorch.loggers.TensorBoardLogger(tmp_path)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_steps=1, logger=logger, accelerator="cpu", **quiet)
    trainer.fit(learner, iter([learner.model.example_batch(2, 3)]))
    assert "deter: 24" in next(tmp_path.rglob("hparams.yaml")).read_text()
    restored = Learner.load_from_checkpoint(next(tmp_path.rglob("*.ckpt")), weights_only=False)
    assert restored.model.config == preset
    torch.testing.assert_close(restored.state_dict(), learner.state_dict())
