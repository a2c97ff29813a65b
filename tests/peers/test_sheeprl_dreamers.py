"""Our DreamerV1, V2 and V3 (2023) against SheepRL's, with the weights copied across.

SheepRL's networks are built from its own default classes and our presets' numbers. It flattens a
grid as (C, H, W) and joins features as [stoch, deter]; we use (H, W, C) and [deter, stoch].
"""

import importlib
from types import SimpleNamespace

import pytest
import torch
from einops import rearrange
from torch import nn
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import PRESETS, fitting, random_value, scramble
from worldnets.spaces import Image, Vector

models = pytest.importorskip("sheeprl.models.models")

OBS = {
    "left": Image((3, 64, 64), layout="CHW"),
    "right": Image((1, 64, 64), layout="CHW"),
    "joints": Vector((5,)),
    "speed": Vector((1,)),
}
NARROW = {"deter": 24, "hidden": 24, "units": 16, "stoch": 4, "classes": 5, "depth": 3}


def agree(ours, theirs):
    assert_close(ours, theirs, atol=1e-4, rtol=0)


def agent(version):
    return importlib.import_module(f"sheeprl.algos.dreamer_{version}.agent")


def build_peer(preset, config):
    images, vectors, size = (["left", "right"], [3, 1]), (["joints", "speed"], [5, 1]), (64, 64)
    parts = agent("v3" if preset == "v3_2023" else "v2")  # its V1 borrows those of V2
    pixels = {"activation": nn.ReLU} if preset == "v1" else {}
    cnn = parts.CNNEncoder(*images, size, config.depth, **pixels)
    encoder = models.MultiEncoder(cnn, parts.MLPEncoder(*vectors, config.encoder_layers, 16))
    features = config.feature_dim
    decoder = models.MultiDecoder(
        parts.CNNDecoder(*images, config.depth, features, cnn.output_dim, size, **pixels),
        parts.MLPDecoder(*vectors, features, config.decoder_layers, 16),
    )

    style, inputs = {"activation": nn.ELU}, config.stoch_dim + 2
    if preset == "v3_2023":
        norm = {"norm_layer": models.LayerNorm, "norm_args": (24, 1e-3)}
        style = {"activation": nn.SiLU, "layer_args": {"bias": False}, **norm}
    width = 2 * config.stoch if preset == "v1" else config.stoch_dim
    nets = [models.MLP(n, width, [24], **style) for n in (24 + encoder.output_dim, 24)]
    if preset == "v1":
        rssm = agent("v1").RSSM(agent("v1").RecurrentModel(inputs, 24), *nets, {})
    else:
        rssm = parts.RSSM(parts.RecurrentModel(inputs, 24, 24), *nets, {}, config.classes)
    return SimpleNamespace(encoder=encoder, decoder=decoder, rssm=rssm)


@torch.no_grad()
def copy(sources, target):
    for source, parameter in zip(sources, target.parameters(), strict=True):
        assert source.shape == parameter.shape
        parameter.copy_(source)


def copy_weights(model, peer):
    config, ours = model.config, model.rssm
    swapped = torch.arange(config.feature_dim).roll(config.stoch_dim)
    grid = torch.arange(model.encoder.cnn_output_dim)
    grid = rearrange(grid, "(cells c) -> (c cells)", c=8 * config.depth)
    peer.embedding_order = torch.cat((grid, len(grid) + torch.arange(16)))
    copy(model.encoder.parameters(), peer.encoder)

    weight, bias, *rest = model.decoder.cnn_decoder.parameters()
    rows = grid if config.image_net == "strided" else slice(None)  # V1 and V2 start from one cell
    copy([weight[rows][:, swapped], bias[rows], *rest], peer.decoder.cnn_decoder)
    first, *rest, weight, bias = model.decoder.mlp_decoder.parameters()
    heads = weight[:5], bias[:5], weight[5:], bias[5:]
    copy([first[:, swapped], *rest, *heads], peer.decoder.mlp_decoder)

    copy(ours.core.parameters(), peer.rssm.recurrent_model)
    copy(ours.latent.prior_net.parameters(), peer.rssm.transition_model)
    first, *rest = ours.latent.posterior_net.parameters()
    columns = torch.cat((torch.arange(24), 24 + peer.embedding_order))
    copy([first[:, columns], *rest], peer.rssm.representation_model)
    if config.learn_initial:
        peer.rssm.initial_recurrent_state.detach().copy_(ours.initial_deter)


@pytest.fixture(params=["v1", "v2", "v3_2023"])
def preset(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["plain", "fast"])
def pair(request, preset):
    model = wn.WorldModel(OBS, Vector((2,)), fitting(PRESETS[preset], NARROW))
    peer = build_peer(preset, model.config)
    copy_weights(scramble(model), peer)
    with torch.no_grad():
        yield wn.set_fast(model, request.param), peer


def test_encoders(pair):
    model, peer = pair
    obs = random_value(OBS, 2, 3)
    scaled = obs | {key: obs[key] / 255 - 0.5 for key in ("left", "right")}
    agree(model.encoder(obs)[..., peer.embedding_order], peer.encoder(scaled))


def test_decoders(pair):
    model, peer = pair
    deter, stoch = torch.randn(2, 3, 24), torch.randn(2, 3, model.config.stoch_dim)
    expected = peer.decoder(torch.cat((stoch, deter), -1))
    expected.update({key: expected[key] + 0.5 for key in ("left", "right")})
    agree(model.decoder(torch.cat((deter, stoch), -1)), expected)


def test_recurrent_steps(pair, preset):
    """SheepRL always samples, so at each step it is given our draw and keeps its own deter."""
    model, peer = pair
    embed, actions = torch.randn(3, 6, model.encoder.output_dim), 2 * torch.rand(3, 6, 2) - 1
    is_first = torch.zeros(3, 6, 1)
    is_first[:, 0] = is_first[1, 3] = 1
    states, _, *params = model.dynamics.filter(embed, actions, is_first[..., 0])
    shape = (4,) if preset == "v1" else (4, 5)
    deter, stoch = torch.randn(1, 3, 24), torch.randn(1, 3, *shape)

    for t in range(6):
        inputs = (x[None, :, t] for x in (actions, embed[..., peer.embedding_order], is_first))
        deter, *_, posterior, prior = output = peer.rssm.dynamic(stoch, deter, *inputs)
        if preset == "v3_2023":
            posterior, prior = output[-1], peer.rssm.prior_logits(deter)
        agree(states.deter[None, :, t], deter)
        for ours, theirs in zip(params, (prior, posterior), strict=True):
            ours = model.rssm.latent.distribution(ours[None, :, t])
            if preset == "v1":
                agree((ours.mean, ours.std), theirs)
            else:
                agree(ours.log_probs, theirs.unflatten(-1, shape).log_softmax(-1))
        stoch = states.stoch[None, :, t].unflatten(-1, shape)

    last = wn.RSSMState(states.deter[:, -1], states.stoch[:, -1])
    _, deter = peer.rssm.imagination(stoch.flatten(2), deter, actions[None, :, 0])
    agree(model.rssm.imagine(last, actions[:, :1]).deter[:, 0], deter[0])


def test_the_two_hot_reward_of_2023():
    two_hot = pytest.importorskip("sheeprl.utils.distribution").TwoHotEncodingDistribution
    head = scramble(wn.WorldModel(Vector(1), Vector(1), PRESETS["v3_2023"](**NARROW)).reward)
    features, rewards = torch.randn(5, 44), torch.tensor([-300.0, -1.0, 0.0, 0.37, 1e4])
    ours, theirs = head.predict(features), two_hot(head(features), dims=1)
    agree(ours.mean, theirs.mean[:, 0])
    agree(ours.loss(rewards), -theirs.log_prob(rewards[:, None]))
