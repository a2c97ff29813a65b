"""Dreamer's actor."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from worldnets._base import trees
from worldnets._base.tensors import check_range
from worldnets.agents.arguments import Preset, network_arguments, preset_arguments
from worldnets.core.saveable import Saveable
from worldnets.distributions.discrete import Categorical
from worldnets.distributions.events import per_element, sum_event
from worldnets.distributions.policy import ClippedGaussian, Policy
from worldnets.functional import upcast
from worldnets.init import Scheme
from worldnets.layers.factories import ModuleType
from worldnets.layers.mlp import Activation, DreamerMLP, Norm
from worldnets.observations import keys
from worldnets.observations.actions import action_range, action_schema, action_specs, coded_range
from worldnets.spaces import Discrete, Vector
from worldnets.spaces.values import as_tensor, torch_dtype


class Actor(Saveable):
    """DreamerV3's policy, for any action space.

    A discrete key is categorical. A continuous one is normal, with the mean tanh(m) and the
    deviation (max_std - min_std) sigmoid(s + 2) + min_std, both scaled from [-1, 1] to its bounds.
    An element without two finite bounds is not scaled, and stays within [-1, 1], or the two units
    next to a bound that excludes 0.

    Args:
        input_dim: The width of the features.
        action_space: As a model takes it.
        units, layers: Of the hidden layers.
        min_std, max_std: Of continuous keys, in half-widths of their range.
        unimix: The share of probability that is spread evenly over a discrete key's choices.
        norm, activation: Classes, or their names in a preset.
        init: See `wn.init.variance_scaling_`.

    Attributes:
        arguments: All of the above but the space, as keywords. They fit in JSON, unless you gave
            a class that no preset names.

    Shape: `(*B, input_dim)` to `(*B, output_dim)`, which holds for each key, in sorted order, its
    logits, or every m and then every s.

    >>> actor = Actor(8, {"grip": Discrete(3), "move": Vector((2,), low=0, high=5)})
    >>> policy = actor.predict(torch.zeros(4, 8), mask={"grip": [False, True, False]})
    >>> action = policy.sample()
    >>> action["grip"], action["move"].shape, policy.log_prob(action).shape
    (tensor([1, 1, 1, 1]), torch.Size([4, 2]), torch.Size([4]))
    """

    _training_settings = "min_std", "max_std", "init"
    _editable = "min_std", "max_std", "unimix"

    def __init__(
        self,
        input_dim: int,
        action_space: object,
        *,
        units: int = 256,
        layers: int = 3,
        min_std: float = 0.1,
        max_std: float = 1.0,
        unimix: float = 0.0,
        norm: ModuleType | Norm = "rms",
        activation: ModuleType | Activation = "silu",
        init: Scheme = "normal_in",
    ) -> None:
        super().__init__()
        if not 0 < min_std <= max_std < math.inf:
            raise ValueError(f"Expected 0 < `min_std` <= `max_std`, got {min_std} and {max_std}.")
        if not 0 <= unimix <= 1:
            raise ValueError(f"`unimix` is a share from 0 to 1, got {unimix}.")
        style, named = network_arguments(input_dim, units, layers, norm, activation, init)
        self.min_std, self.max_std, self.unimix = float(min_std), float(max_std), float(unimix)
        spread = {"min_std": self.min_std, "max_std": self.max_std, "unimix": self.unimix}
        self.arguments = {**named, **spread}
        self.action_space = action_schema(action_space)
        self._specs = action_specs(self.action_space)
        self._widths = [s.width * (1 + isinstance(s, Vector)) for s in self._specs.values()]
        self.input_dim, self.output_dim = int(input_dim), sum(self._widths)
        self.mlp = DreamerMLP(input_dim, self.output_dim, [units] * layers, scale=0.01, **style)
        self._bounded = {k: coded_range(s) for k, s in self._specs.items() if isinstance(s, Vector)}
        for key, used in self._bounded.items():
            if used != self._specs[key]:
                warnings.warn(
                    f"{self.action_space.label(key)} is unbounded, so the actor keeps it from "
                    f"{used.low} to {used.high}. For another range, "
                    "give the model and the actor wn.spaces.Vector(shape, low=..., high=...).",
                    stacklevel=2,
                )

    @classmethod
    def from_preset(cls, config: Preset, action_space: object, **changes: Any) -> "Actor":
        """An actor in the style of a preset or a model; keywords overrule them."""
        style = {k: x for k, x in preset_arguments(config).items() if k not in ("output", "bins")}
        return cls(action_space=action_space, **style | changes)

    def forward(self, features: Tensor) -> Tensor:
        return self.mlp(features)

    def predict(self, features: Tensor, mask: object = None) -> Policy:
        """The distribution of actions `(*B, ...)`, with `mode`, `sample`, `log_prob`, `entropy`.

        Args:
            features: `(*B, input_dim)`.
            mask: Bools, or 0 and 1, that are true for allowed choices, nested like the space; keys
                may be left out. Each is `(*B, n)` or `(n,)`. Several choices in one key take their
                masks joined on the last axis, or as a tuple.
        """
        masks = self._masks(mask)
        outputs = upcast(self(features)).split(self._widths, -1)
        parts: dict[str, Categorical | ClippedGaussian] = {}
        for (key, spec), output in zip(self._specs.items(), outputs, strict=True):
            if isinstance(spec, Discrete):
                allowed = self._allowed(masks[key], key, output) if key in masks else None
                part = keys.categorical(spec, output, allowed)
                parts[key] = dataclasses.replace(part, unimix=self.unimix, dtype=torch_dtype(spec))
            else:
                parts[key] = self._normal(key, spec, output)
        return Policy(self.action_space, parts)

    def _normal(self, key: str, spec: Vector, output: Tensor) -> ClippedGaussian:
        m, s = output.unflatten(-1, (2, *spec.shape)).unbind(output.dim() - 1)
        centre, half = (per_element(spec, values, output) for values in action_range(spec))
        std = (self.max_std - self.min_std) * torch.sigmoid(s + 2) + self.min_std
        return ClippedGaussian(centre + half * m.tanh(), half * std, self._bounded[key])

    @property
    def _fused_heads(self) -> tuple[nn.Module, list[int]]:
        """The official code has a layer for each key's logits, means and deviations."""
        specs = self._specs.values()
        return self.mlp.model[-1], [
            s.width for s in specs for _ in range(1 + isinstance(s, Vector))
        ]

    def _masks(self, mask: object) -> dict[str, object]:
        """The masks by key. A stray one is an error, because ignoring it would allow everything."""
        discrete = [key for key, spec in self._specs.items() if isinstance(spec, Discrete)]

        def children(path: trees.Path, node: object) -> trees.Branch | None:
            is_leaf = trees.key(path) in self._specs and not isinstance(node, Mapping)
            return None if is_leaf or isinstance(node, list) else trees.containers(path, node)

        found = {trees.key(path): x for path, x in trees.leaves(mask, children) if x is not None}
        for key, item in found.items():
            if key not in discrete:
                raise ValueError(
                    f"`mask` has a {type(item).__name__} for {self.action_space.label(key)}, but "
                    f"masks fit only {[self.action_space.label(k) for k in discrete]}. Nest it "
                    "like the action space, and leave out continuous keys."
                )
        return found

    def _allowed(self, given: object, key: str, logits: Tensor) -> Tensor:
        label, spec = f"The mask of {self.action_space.label(key)}", self._specs[key]
        if spec.shape and isinstance(given, tuple):
            given = torch.cat([as_tensor(item, logits.device, label) for item in given], -1)
        mask = as_tensor(given, logits.device, label)
        wanted = logits.shape[-1:] if mask.dim() == 1 else logits.shape
        if mask.is_floating_point() or mask.shape != wanted:
            raise ValueError(
                f"{label} must be bool or integer with shape {tuple(logits.shape)} or "
                f"({spec.width},), true where allowed; got {mask.dtype} {tuple(mask.shape)}."
            )
        if mask.dtype != torch.bool:
            check_range(mask.long(), 2, label, "0 or 1")
        return mask.bool()


def saturation(policy: Policy) -> Tensor | float:
    """`(*B)`: minus the log of the tanh's slope at each continuous mean, summed."""
    total: Tensor | float = 0.0
    for key, part in policy.parts.items():
        if isinstance(spec := policy.space.leaves[key], Vector):
            centre, half = (per_element(spec, values, part.mean) for values in action_range(spec))
            slope = (1 - ((part.mean - centre) / half).square()).clamp(min=0) + 1e-6
            total = total - sum_event(slope.log(), len(spec.shape))
    return total
