"""Translate an official run's options. Each that changes the maths is honoured or refused."""

import contextlib
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, Final, TypeVar

from worldnets.models.dreamer.presets import Config
from worldnets.spaces import Image, Schema, Vector

Choice = TypeVar("Choice")

_ENCODER, _DECODER, _RSSM = "enc.simple", "dec.simple", "dyn.rssm"
_NETWORKS = (_RSSM, _ENCODER, _DECODER, "rewhead", "conhead")

# JAX's "gelu" is the tanh approximation, and the official "layer" norm has another epsilon and
# keeps the bias before it, so neither is what goes by that name here.
_ACTIVATIONS: Final = ("silu", "elu", "relu", "mish", "tanh")
_NORMS: Final = ("rms", "none")

_EVERYWHERE = "act norm winit binit outscale"  # the last three only set the starting weights
_CODER = f"{_EVERYWHERE} depth mults kernel layers units outer strided symlog"
_KNOWN = {
    _ENCODER: _CODER,
    _DECODER: f"{_CODER} bspace",
    _RSSM: f"{_EVERYWHERE} deter hidden stoch classes blocks unimix free_nats absolute unroll "
    "dynlayers imglayers obslayers",
    "rewhead": f"{_EVERYWHERE} layers units output bins",
    "conhead": f"{_EVERYWHERE} layers units output",
    "value": f"{_EVERYWHERE} layers units output bins",
    "policy": f"{_EVERYWHERE} layers units minstd maxstd unimix",
    "loss_scales": "rec rew con dyn rep policy value repval",
}


class Options:
    """The `agent` section of the config at `path`, read by dotted name.

    `tensors`, the number of saved arrays, bounds how many layers the config can claim.
    """

    def __init__(self, agent: dict[str, object], path: Path, tensors: int) -> None:
        self.agent, self.path, self.tensors = agent, path, tensors
        for part, kind in (("enc", "simple"), ("dec", "simple"), ("dyn", "rssm")):
            self.choice(f"{part}.typ", [kind])
        for section, known in _KNOWN.items():
            entries = self.get(section)
            if not isinstance(entries, dict):
                raise self.refuse(section, "a section of options")
            for name in entries:
                if name not in known.split():
                    raise ValueError(
                        f"{path}: the option agent.{section}.{name} is not supported. Only runs "
                        "of the unmodified official code can be read."
                    )

    def get(self, name: str, default: object = None) -> object:
        node: object = self.agent
        for part in name.split("."):
            node = node.get(part) if isinstance(node, dict) else None
        if node is None and default is None:
            raise ValueError(f"{self.path} lacks agent.{name}; is it cut short?")
        return default if node is None else node

    def refuse(self, name: str, wanted: str) -> ValueError:
        return ValueError(
            f"{self.path}: agent.{name} is {self.get(name, 'unset')!r}, which is not supported; "
            f"it must be {wanted}."
        )

    def choice(self, name: str, allowed: Collection[Choice], default: object = None) -> Choice:
        value = self.get(name, default)
        for option in allowed:
            if option == value:
                return option
        raise self.refuse(name, " or ".join(map(repr, allowed)))

    def count(self, name: str, least: int = 1) -> int:
        value = self.get(name)
        if type(value) is not int or value < least:
            raise self.refuse(name, f"an integer of at least {least}")
        return value

    def layers(self, name: str, least: int = 0) -> int:
        if self.count(name, least) > self.tensors:
            raise self.refuse(name, "the number of layers in the checkpoint")
        return self.count(name, least)

    def odd(self, name: str) -> int:
        if self.count(name) % 2 == 0:
            raise self.refuse(name, "odd")
        return self.count(name)

    def number(self, name: str) -> float:
        value = self.get(name)
        with contextlib.suppress(ValueError, OverflowError):
            # To a YAML 1.1 reader, 1e-08 is a string.
            if 0 <= (number := float(str(value))) < math.inf:
                return number
        raise self.refuse(name, "a finite number of at least 0")

    def mults(self, name: str) -> tuple[int, ...]:
        value = self.get(name)
        stages = value if isinstance(value, list) else []
        if not 0 < len(stages) <= self.tensors or any(type(x) is not int or x < 1 for x in stages):
            raise self.refuse(name, "a list of positive integers, one per stage")
        return tuple(stages)

    def shared(self, option: str, allowed: Collection[Choice]) -> Choice:
        """An option that a world model has once, and the official code once per network."""
        first = self.choice(f"{_RSSM}.{option}", allowed)
        for network in _NETWORKS:
            if self.get(f"{network}.{option}") != first:
                raise self.refuse(f"{network}.{option}", f"{first!r}, like agent.{_RSSM}.{option}")
        return first


def _image_fields(options: Options) -> dict[str, Any]:
    fields: dict[str, object] = {"decoder_blocks": options.count(f"{_DECODER}.bspace", 0)}
    for prefix, section in (("", _ENCODER), ("decoder_", _DECODER)):
        options.choice(f"{section}.outer", [False])
        options.choice(f"{section}.strided", [False])
        fields[f"{prefix}depth"] = options.count(f"{section}.depth")
        fields[f"{prefix}mults"] = options.mults(f"{section}.mults")
        fields[f"{prefix}kernel"] = options.odd(f"{section}.kernel")
    return fields


def _symlog(options: Options) -> bool:
    decoder = options.choice(f"{_DECODER}.symlog", [True, False], default=True)
    if options.get(f"{_ENCODER}.symlog") != decoder:
        raise options.refuse(f"{_ENCODER}.symlog", f"{decoder}, like the decoder's")
    return bool(decoder)


def world_model_config(options: Options, obs: Schema) -> Config:
    """The run's world model. The options of networks that `obs` does not need are not read."""
    options.choice(f"{_RSSM}.absolute", [False])
    options.choice("reward_grad", [True])
    options.choice("rewhead.output", ["symexp_twohot"])
    options.choice("conhead.output", ["binary"])
    discounted = options.choice("contdisc", [True, False])
    if discounted and options.number("horizon") <= 1:
        raise options.refuse("horizon", "above 1")
    kinds = {type(spec) for spec in obs.leaves.values()}
    return Config(
        clip_unbounded=True,
        deter=options.count(f"{_RSSM}.deter"),
        hidden=options.count(f"{_RSSM}.hidden"),
        blocks=options.count(f"{_RSSM}.blocks"),
        core_layers=options.layers(f"{_RSSM}.dynlayers"),
        stoch=options.count(f"{_RSSM}.stoch"),
        classes=options.count(f"{_RSSM}.classes"),
        unimix=options.number(f"{_RSSM}.unimix"),
        prior_layers=options.layers(f"{_RSSM}.imglayers"),
        posterior_layers=options.layers(f"{_RSSM}.obslayers"),
        norm=options.shared("norm", _NORMS),
        activation=options.shared("act", _ACTIVATIONS),
        units=options.count(f"{_ENCODER}.units"),
        encoder_layers=options.layers(f"{_ENCODER}.layers", 1),
        decoder_units=options.count(f"{_DECODER}.units"),
        decoder_layers=options.layers(f"{_DECODER}.layers"),
        symlog=_symlog(options) if Vector in kinds else True,
        bins=options.odd("rewhead.bins"),  # an even official grid holds 0 twice
        reward_layers=options.layers("rewhead.layers"),
        reward_units=options.count("rewhead.units"),
        continue_layers=options.layers("conhead.layers"),
        continue_units=options.count("conhead.units"),
        horizon=options.number("horizon") if discounted else None,
        free_nats=options.number(f"{_RSSM}.free_nats"),
        dynamics_weight=options.number("loss_scales.dyn"),
        representation_weight=options.number("loss_scales.rep"),
        obs_weight=options.number("loss_scales.rec"),
        reward_weight=options.number("loss_scales.rew"),
        continue_weight=options.number("loss_scales.con"),
        **(_image_fields(options) if Image in kinds else {}),
    )


def _head_arguments(options: Options, section: str) -> dict[str, object]:
    return {
        "units": options.count(f"{section}.units"),
        "layers": options.layers(f"{section}.layers"),
        "norm": options.choice(f"{section}.norm", _NORMS),
        "activation": options.choice(f"{section}.act", _ACTIVATIONS),
    }


def actor_arguments(options: Options) -> dict[str, Any]:
    """Keywords for `Actor`. The official categorical policy ignores its `unimix` option."""
    options.choice("policy_dist_disc", ["categorical"])
    options.choice("policy_dist_cont", ["bounded_normal"])
    stds = {"min_std": options.number("policy.minstd"), "max_std": options.number("policy.maxstd")}
    return _head_arguments(options, "policy") | stds


def critic_arguments(options: Options) -> dict[str, Any]:
    """Keywords for `Critic`."""
    options.choice("value.output", ["symexp_twohot"])
    options.choice("valnorm.impl", ["none"])
    options.choice("slowvalue.every", [1])
    rest = {"bins": options.odd("value.bins"), "slow_rate": options.number("slowvalue.rate")}
    return _head_arguments(options, "value") | rest
