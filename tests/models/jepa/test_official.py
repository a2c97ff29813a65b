"""LeWM against a run of its authors' code, and DINOv2 against transformers."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import worldnets as wn
from worldnets.spaces import Image, Vector

FOLDER = Path(__file__).parents[2] / "fixtures" / "lewm"
RUN = {name: torch.as_tensor(x) for name, x in np.load(FOLDER / "run.npz").items()}
STEPS = RUN["pixels"], F.pad(RUN["action"], (0, 0, 1, -1)), torch.zeros(5, 7, dtype=torch.bool)


def same(found, wanted):
    assert_close(
        found, RUN[wanted].float() if isinstance(wanted, str) else wanted, atol=1e-4, rtol=1e-4
    )


def written(folder, weights, edit=lambda config: None):
    config = json.loads((FOLDER / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(weights, folder / "weights.pt")
    return folder


@pytest.fixture(params=["plain", "default", "accelerated"])
def model(request):
    model = wn.set_fast(wn.load_lewm(FOLDER), request.param != "plain")
    return wn.accelerate(model, request.param == "accelerated")


@pytest.mark.parametrize("context, suffix", [(3, ""), (1, "_one")])
@torch.no_grad()
def test_rollouts_and_goal_costs(model, context, suffix):
    same(model.observe(*STEPS).features, "embedding")
    start = model.observe(*(x[:, :context] for x in STEPS)).last
    actions = STEPS[1][:, context : context + 4]
    dream = model.imagine(start, actions).features
    same(dream, f"dream{suffix}")
    same(model.imagine_plans(start, actions[:, None]).features[:, 0], f"dream{suffix}")
    same(model.goal_cost(dream[:, -1], model.encode_goal(RUN["goal"])), f"goal_cost{suffix}")


def test_predictions_and_losses(model):
    directions = RUN["sigreg/directions"]
    same(model.predict(RUN["embedding"][:, :3], RUN["action"][:, :3]), "prediction")
    same(model.sigreg.along(RUN["embedding"], directions), "sigreg/value")
    model.sigreg.of = lambda x, **_: model.sigreg.along(x, directions)
    out = model(
        {name: x[:, :4] for name, x in zip(("obs", "prev_action", "is_first"), STEPS, strict=True)}
    )
    same(out.losses["prediction"].mean(), "loss/prediction")
    same(out.losses["sigreg"], "loss/sigreg")
    same(out.loss, "loss/total")


def test_the_names_of_transformers_5_and_a_config_without_widths(tmp_path):
    names = {
        r"encoder\.encoder\.layer": "encoder.layers",
        r"attention\.attention\.(\w)\w+": r"attention.\1_proj",
        r"attention\.output\.dense": "attention.o_proj",
        r"intermediate\.dense": "mlp.fc1",
        r"output\.dense": "mlp.fc2",
    }
    weights = torch.load(FOLDER / "weights.pt")
    for pattern, new in names.items():
        weights = {re.sub(pattern, new, name): x for name, x in weights.items()}

    def edit(config):
        config["encoder"] = {"_target_": "os.system", "size": "tiny", "image_size": 28}

    same(wn.load_lewm(written(tmp_path, weights, edit)).encode(RUN["pixels"]), "embedding")


def test_a_loaded_model_is_saved_and_keeps_its_actions_through_training(tmp_path):
    model = wn.load_lewm(FOLDER)
    wn.save(model, tmp_path / "model")
    same(wn.load(tmp_path / "model").observe(*STEPS).features, "embedding")
    model.train()({"obs": STEPS[0], "prev_action": 5 + STEPS[1], "is_first": STEPS[2]})
    same(model._scaled(model.encode_actions(3 * RUN["action"])), 3 * RUN["action"])


def test_the_last_epoch_opens_where_training_wrote_no_other_weights(tmp_path):
    (tmp_path / "config.json").write_bytes((FOLDER / "config.json").read_bytes())
    (tmp_path / "weights_epoch_10.pt").write_bytes((FOLDER / "weights.pt").read_bytes())
    (tmp_path / "weights_epoch_9.pt").touch()
    for path in tmp_path, tmp_path / "weights_epoch_10.pt":
        assert_close(wn.load_lewm(path).state_dict(), wn.load_lewm(FOLDER).state_dict())


def test_damaged_folders_are_refused_by_name(tmp_path):
    weights = torch.load(FOLDER / "weights.pt")
    with pytest.raises(ValueError, match="no whole LeWM.*heads"):
        wn.load_lewm(written(tmp_path, weights, lambda config: config["predictor"].pop("heads")))
    with pytest.raises(ValueError, match="weights.pt does not fit.*`stray`"):
        wn.load_lewm(written(tmp_path, weights | {"stray": torch.zeros(1)}))


@pytest.mark.slow
@pytest.mark.parametrize("side", [28, 42])
def test_dinov2_equals_that_of_transformers_and_is_saved_whole(side, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=28,
        layerscale_value=0.7,
    )
    theirs = transformers.Dinov2Model(config).eval()
    theirs.save_pretrained(tmp_path)
    model = wn.create_model(
        "dino_wm", Image((side, side, 3)), Vector(2), encoder=tmp_path, image_size=side
    )
    wn.save(model, tmp_path / "saved")
    (tmp_path / "model.safetensors").unlink()
    frames = torch.randint(256, (2, side, side, 3), dtype=torch.uint8)
    wanted = theirs(frames.movedim(-1, 1) / 127.5 - 1).last_hidden_state[:, 1:]
    same(wn.load(tmp_path / "saved").precompute(frames), wanted)


def test_the_published_size():
    with torch.device("meta"):
        model = wn.create_model("lewm", Image((224, 224, 3)), Vector(10), "published")
    vit, predictor = 5_501_376, 6 * 1_798_400 + 3 * 192 + 2 * 192
    assert wn.training.numel(model) == vit + predictor + 2 * 792_768 + 156_206
