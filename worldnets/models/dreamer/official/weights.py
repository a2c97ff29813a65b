"""Lay an official run's arrays into modules that were built on the meta device."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from worldnets.agents import Actor, Critic
from worldnets.layers.base import required
from worldnets.layers.linear import BlockLinear
from worldnets.models.dreamer.dynamics import RSSM
from worldnets.models.dreamer.model import WorldModel
from worldnets.models.dreamer.official.spaces import Keys

# An official layer's path, or for layers that are joined on their outputs, the width of each.
Source = str | dict[str, int]


class Weights:
    """The saved arrays, each of which is taken once."""

    def __init__(self, params: Mapping[str, np.ndarray]) -> None:
        self.left = dict(params)

    def take(self, name: str, shape: Sequence[int]) -> Tensor:
        if name not in self.left:
            raise ValueError(f"The config and the spaces call for {name}, which was not saved.")
        array = self.left.pop(name)
        if array.shape != tuple(shape):
            raise ValueError(
                f"The config and the spaces call for {name} of shape {tuple(shape)}, but it has "
                f"{array.shape}. Check the image size, and that config.yaml is this run's."
            )
        if array.dtype.kind != "f" or not np.isfinite(array).all():
            raise ValueError(f"{name} is damaged: its values are not all finite floats.")
        return torch.from_numpy(array.astype(np.float32, order="C"))

    def _layer(self, layer: nn.Module, source: Source) -> tuple[Tensor, Tensor]:
        shape = layer.get_parameter("weight").shape
        if isinstance(layer, BlockLinear):
            kernel = self.take(f"{source}/kernel", shape)
            return kernel, self.take(f"{source}/bias", (layer.out_features,))
        widths = {source: shape[0]} if isinstance(source, str) else source
        # (*taps, in, out) to (out, in, *taps)
        kernels = [
            self.take(f"{path}/kernel", (*shape[2:], shape[1], width)).movedim((-1, -2), (0, 1))
            for path, width in widths.items()
        ]
        biases = [self.take(f"{path}/bias", (width,)) for path, width in widths.items()]
        return torch.cat(kernels), torch.cat(biases)

    def fill(self, module: nn.Module, sources: Sequence[Source]) -> list[nn.Module]:
        """Fill the layers of `module` in order, each with the norm after it; return the layers."""
        layers: list[nn.Module] = []
        for child in module.modules():
            if "bias" in dict(child.named_parameters(recurse=False)):
                _assign(child, *self._layer(child, sources[len(layers)]))
                layers.append(child)
            elif hasattr(child, "weight"):
                self.fill_norm(child, _norm_after(str(sources[len(layers) - 1])))
        return layers

    def fill_norm(self, norm: nn.Module, path: str) -> None:
        norm.weight = nn.Parameter(self.take(f"{path}/scale", norm.get_parameter("weight").shape))


def _assign(layer: nn.Module, weight: Tensor, bias: Tensor) -> None:
    layer.weight, layer.bias = (nn.Parameter(x.detach().contiguous()) for x in (weight, bias))


def _norm_after(path: str) -> str:
    return path.replace("/linear", "/norm") if "/mlp/linear" in path else f"{path}norm"


def _numbered(prefix: str, count: int) -> list[Source]:
    return [f"{prefix}{i}" for i in range(count)]


def _head_sources(network: str, layers: int, output: Source) -> list[Source]:
    """The layers of an official MLP head."""
    return [*_numbered(f"{network}/mlp/linear", layers), output]


def _deter_first(layer: nn.Module, deter_dim: int) -> None:
    """The official decoder reads [stoch, deter]."""
    _assign(layer, layer.get_parameter("weight").roll(deter_dim, 1), layer.get_parameter("bias"))


def _fill_image_decoder(
    net: Any, model: WorldModel, weights: Weights, cameras: Sequence[str]
) -> None:
    config, specs = model.config, required(model.decoder.cnn_decoder, "decoder", "groups")[0].specs
    if config.decoder_blocks:
        weights.fill(net.projection, ["dec/sp0", "dec/sp1", "dec/sp2"])
    else:
        _deter_first(weights.fill(net.projection, ["dec/space"])[0], config.deter)
    if config.norm != "none":
        path = "dec/spnorm" if config.decoder_blocks else "dec/spacenorm"
        weights.fill_norm(net.grid_norm[0], path)
    stages = _numbered("dec/conv", len(config.decoder_mults or config.mults) - 1)
    last = weights.fill(net.decnn, [*reversed(stages), "dec/imgout"])[-1]
    owners = [key for key in cameras for _ in range(specs[key].channels)]
    rows = sorted(range(len(owners)), key=owners.__getitem__)
    _assign(last, last.get_parameter("weight")[rows], last.get_parameter("bias")[rows])


def fill_world_model(model: Any, weights: Weights, obs: Keys, cameras: Sequence[str]) -> None:
    """`cameras` is the order of the official decoder's channels."""
    config, rssm = model.config, cast(RSSM, model.dynamics)
    latent = rssm.latent
    if obs.cameras:
        weights.fill(model.encoder.cnn_encoder, _numbered("enc/cnn", len(config.mults)))
        _fill_image_decoder(model.decoder.cnn_decoder.nets[0], model, weights, cameras)
    if obs.heads:
        weights.fill(model.encoder.mlp_encoder, _numbered("enc/mlp", config.encoder_layers))
        sources = _head_sources("dec", config.decoder_layers, obs.outputs("pred"))
        _deter_first(weights.fill(model.decoder.mlp_decoder, sources)[0], config.deter)
    core = [*_numbered("dyn/dynin", 3), *_numbered("dyn/dynhid", config.core_layers), "dyn/dyngru"]
    weights.fill(rssm.core, core)
    weights.fill(latent.prior_net, [*_numbered("dyn/prior", config.prior_layers), "dyn/priorlogit"])
    posterior = [*_numbered("dyn/obs", config.posterior_layers), "dyn/obslogit"]
    weights.fill(latent.posterior_net, posterior)
    weights.fill(model.reward, _head_sources("rew", config.reward_layers, "rew/head/logits"))
    weights.fill(model.continuation, _head_sources("con", config.continue_layers, "con/head/logit"))


def fill_actor(actor: Actor, weights: Weights, actions: Keys) -> None:
    outputs = actions.outputs("mean", "stddev")
    weights.fill(actor, _head_sources("pol", actor.arguments["layers"], outputs))


def fill_critic(critic: Critic, weights: Weights) -> None:
    """Without a saved slow copy, it starts equal to the value head."""
    if not any(name.startswith("slowval/") for name in weights.left):
        weights.left |= {f"slow{k}": x for k, x in weights.left.items() if k.startswith("val/")}
    for head, network in ((critic.value, "val"), (critic.slow, "slowval")):
        layers = critic.arguments["layers"]
        weights.fill(head, _head_sources(network, layers, f"{network}/head/logits"))
    critic.slow.requires_grad_(False)
