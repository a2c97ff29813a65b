import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from tests.models.dreamer4.parts import OBS, reach, seeded, tokenizer, trained
from tests.observations.samples import random_value
from worldnets.spaces import Discrete, Image, Vector


def test_no_frame_sees_a_later_one_or_an_earlier_episode():
    model, is_first = trained(tokenizer(Image((5, 5, 1), float))), torch.arange(6) == 3
    wanted = [[0], [0, 1], [0, 1, 2], [3], [3, 4], [3, 4, 5]]
    frames, latents = (torch.rand(6, *s).double().requires_grad_() for s in ((5, 5, 1), (2, 3)))
    assert reach(model.encode(frames, is_first)[0], frames) == wanted
    assert reach(model.decode(latents, is_first)[0].mean, latents) == wanted
    assert reach(model(frames, is_first, sample=False), frames) == wanted


def test_nan_stays_in_its_episode():
    model, obs = trained(tokenizer()), random_value(OBS, 5)
    obs["arm"][1] = math.nan
    loss = model(obs, [0, 0, 0, 1, 0], sample=False)
    assert loss.isnan().tolist() == [False, True, True, False, False]
    assert_close(loss[3:], model(tree_map(lambda x: x[3:], obs), sample=False))


def test_each_token_attends_as_the_paper_says():
    model, seen = trained(tokenizer(layers=4)), {}
    for name in ("encoder", "decoder"):
        getattr(model, name).register_forward_hook(
            lambda _, inputs, outputs, name=name: seen.update({name: (inputs[0], outputs[0])})
        )
    model(random_value(OBS, 1), sample=False)

    def pattern(name):
        x, y = seen[name]
        rows = (torch.autograd.grad(token.sin().sum(), x, retain_graph=True)[0] for token in y[0])
        return ["".join(".x"[bool(g.any())] for g in row[0]) for row in rows]

    # The arm, the eye's four patches, the tool, and two latents.
    assert pattern("encoder") == ["x.......", *[".xxxx..."] * 4, ".....x..", *["xxxxxxxx"] * 2]
    # Here the latents come first.
    assert pattern("decoder") == [*["xx......"] * 2, "xxx.....", *["xx.xxxx."] * 4, "xx.....x"]


@torch.no_grad()
def test_frame_by_frame_with_the_caches_equals_the_full_pass():
    model, obs, is_first = trained(tokenizer()), random_value(OBS, 2, 7), torch.rand(2, 7) < 0.15
    latents, _ = model.encode(obs, is_first)
    decoded, _ = model.decode(latents, is_first)
    encoder_cache = decoder_cache = None
    for t in range(7):
        row, first = tree_map(lambda x, t=t: x[:, [t]], (obs, is_first))
        z, encoder_cache = model.encode(row, first, encoder_cache)
        frame, decoder_cache = model.decode(z, first, decoder_cache)
        assert_close(z, latents[:, [t]])
        assert_close(frame["eye"].mean, decoded["eye"].mean[:, [t]])


@torch.no_grad()
def test_the_loss_is_each_keys_error_per_value_and_the_latents_are_bounded():
    model, obs = trained(tokenizer()), random_value(OBS, 2, 3)
    decoded, _ = model.decode(model.encode(obs)[0])
    pixels = ((decoded["eye"].mean - obs["eye"]) / 255).square().mean((-3, -2, -1))
    arm = [x.sign() * x.abs().log1p() for x in (decoded["arm"].mean, obs["arm"].double())]
    wanted = (
        pixels + (arm[0] - arm[1]).square().mean(-1) - decoded["tool"].log_prob(obs["tool"]) / 2
    )
    assert_close(model(obs, sample=False), wanted)
    model.narrow.weight.mul_(100)
    assert 0.99 < model.encode(obs)[0].abs().max() <= 1


@torch.no_grad()
def test_each_frame_hides_a_share_of_its_patches_that_is_uniform_up_to_the_limit():
    space = Image((12, 12, 1))
    model, seen = tokenizer(space, patch=2, layers=1, width=2, heads=1), []
    model.encoder_slots.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    obs, before = random_value(space, 1000), torch.get_rng_state()
    model(obs, generator=seeded())
    model(obs[:9], sample=False)
    hidden, none = ((~tokens.any(-1)).float().mean(-1) for tokens in seen)
    quartiles = hidden.quantile(torch.tensor([0.25, 0.5, 0.75])).tolist()
    assert quartiles == pytest.approx([0.225, 0.45, 0.675], abs=0.04)
    assert not none.any() and torch.get_rng_state().equal(before)


@pytest.mark.parametrize(
    "space",
    [
        Image((5, 9, 3)),
        Image((2, 9, 5), float, "CHW"),
        Image((3, 3), layout="HW"),
        Image((5, 6), bool, "HW"),
        Image((2, 5, 6, 3), layout="THWC"),
        Image((2, 3, 5, 6), layout="TCHW"),
        Vector(()),
        Vector((2, 3), "int16"),
        Discrete(2, shape=(3,), dtype=bool),
        Discrete(4, start=-1),
        Discrete(2, shape=(2, 3)),
    ],
    ids=str,
)
def test_any_key_comes_back_in_its_own_shape(space):
    model, obs = tokenizer(space), random_value(space, 2, 3)
    latents, _ = model.encode(obs.numpy())
    mode, loss = model.decode(latents)[0].mode, model(obs)
    assert latents.shape == (2, 3, 2, 3) and mode.shape == obs.shape
    assert mode.is_floating_point() == obs.is_floating_point()
    assert loss.shape == (2, 3) and loss.isfinite().all()


@pytest.mark.parametrize("layout", ["HWC", "CHW", "TCHW"])
def test_a_patch_is_read_from_the_pixels_that_it_is_written_to(layout):
    space = Image([{"T": 2, "H": 5, "W": 9, "C": 3}[axis] for axis in layout], layout=layout)
    (part,), frames = tokenizer(space).modalities, random_value(space, 2)
    part.read, part.embed.forward = torch.nn.Identity(), lambda x: x
    assert_close(part.predict(part.encode(frames)).mode, frames)


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="`max_masked` is a probability"):
        tokenizer(max_masked=90)
    with pytest.raises(ValueError, match="`patch` must be at least 1"):
        tokenizer(Vector(2), patch=0)
    model = tokenizer()
    with pytest.raises(ValueError, match="T, tokens, width"):
        model(random_value(OBS))
    with pytest.raises(ValueError, match="one flag per step"):
        model(random_value(OBS, 2, 3), torch.zeros(3))
    with pytest.raises(ValueError, match=r"latents of shape \(..., T, 2, 3\)"):
        model.decode(torch.zeros(4, 3, 2))
