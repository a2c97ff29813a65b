"""The acting step and the rollout, as graphs that run without worldnets."""

import copy
import importlib.util
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor, nn

from worldnets._base.files import PathLike, atomic_path
from worldnets._base.private import pytree
from worldnets._base.states import State, add_time_axis, features_of
from worldnets.agents import Actor
from worldnets.core.model import Model
from worldnets.core.steering import Steered
from worldnets.layers.base import FastModule, as_size, placement, required
from worldnets.spaces import Schema
from worldnets.spaces.schema import listed_leaves

_ROWS = 2  # a batch of 1 would be taken for a constant


class _Step(nn.Module):
    def __init__(self, model: Model, actor: Actor | None, sample: bool) -> None:
        super().__init__()
        unused = [getattr(model, name, None) for name in model._unused_in_acting]
        self.model, self.actor = copy.deepcopy((model, actor), dict.fromkeys(map(id, unused)))
        self.sample, self.layout = sample, pytree.tree_structure(model.initial(1))

    def forward(
        self, obs: object, prev_action: object, is_first: Tensor, *state: Tensor
    ) -> tuple[object, ...]:
        before = pytree.tree_unflatten(state, self.layout)
        after = self.model.step(obs, prev_action, is_first, before, sample=self.sample)
        if self.actor is None:
            return tuple(pytree.tree_leaves(after))
        policy = self.actor.predict(features_of(after))
        return policy.sample() if self.sample else policy.mode, *pytree.tree_leaves(after)


class _Rollout(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.layout = copy.deepcopy(model), pytree.tree_structure(model.initial(1))

    def forward(self, actions: object, goal: object, *state: Tensor) -> dict[str, Tensor]:
        model = self.model
        ahead = model.imagine(pytree.tree_unflatten(state, self.layout), actions, sample=False)
        found = {"features": ahead.features, "reward": ahead.reward, "alive": ahead.alive}
        if pytree.tree_leaves(goal):
            found["cost"] = model.goal_cost(ahead.features, add_time_axis(model.encode_goal(goal)))
        return {name: x for name, x in found.items() if x is not None}


def _state_names(state: State) -> list[str]:
    """Each field's name, numbered if the field holds several tensors."""
    if isinstance(state, Steered):
        return [*_state_names(state.inner), *(f"held_{name}" for name in state.held._fields)]
    names = []
    for name, field in (state._asdict() if hasattr(state, "_asdict") else state).items():
        count = len(pytree.tree_leaves(field))
        names += [name] if isinstance(field, Tensor) else [f"{name}{i}" for i in range(count)]
    return names


def _names(space: Schema, name: str) -> list[str]:
    """The leaves' names in the order of their nesting, which is the order of a graph's inputs."""
    return [f"{name}/{key}" if key else name for key, _ in listed_leaves(space)]


def _check(model: object, actor: object, path: PathLike | None) -> None:
    if not isinstance(model, Model) or not isinstance(actor, Actor | None):
        raise TypeError(
            f"An export takes a wn.Model and an Actor, got {type(model).__name__} and "
            f"{type(actor).__name__}."
        )
    if actor and (actor.action_space != model.action_space or actor.input_dim != model.feature_dim):
        raise ValueError(
            f"The actor maps {actor.input_dim} features to {actor.action_space}, but the model "
            f"has {model.feature_dim} and takes {model.action_space}. Pass its own actor."
        )
    if actor and placement(actor) != model.placement:
        raise ValueError(
            f"The model is {model.placement}, but the actor is {placement(actor)}. Give both "
            "the same device and dtype."
        )
    if path is None:
        return
    if Path(path).suffix not in (".onnx", ".pt2"):
        raise ValueError(f"{path} must end in .onnx, or for torch.export's own format in .pt2.")
    if Path(path).suffix == ".onnx" and importlib.util.find_spec("onnxscript") is None:
        raise ImportError("Exporting to ONNX needs an extra: pip install 'worldnets[export]'.")


def export_step(
    model: Model, actor: Actor | None = None, path: PathLike | None = None, *, sample: bool = False
) -> torch.export.ExportedProgram:
    """Export one step of acting, for any batch size.

    The graph maps `(obs, prev_action, is_first, *state)` to `(action, *state)`, or without an actor
    to the state alone. That is the tensors of `model.initial(batch)`, in order. Each input has one
    leading batch axis; observations and actions are raw, in their space's dtype, and `is_first` is
    bool. Where it is set, the other inputs but `obs` are ignored: start with zeros.

    In ONNX the inputs are called "obs/<key>", "prev_action/<key>" (for a bare space, "obs" and
    "prev_action"), "is_first" and as the state's fields are, such as "deter" or "carry0". The
    outputs are "action/<key>" and "next_<field>".

    Args:
        model, actor: They are copied, not changed.
        path: A file to write, atomically: .onnx, or .pt2 for `torch.export.load`.
        sample: Draw the latent and the action with the runtime's own random numbers, as in
            training. By default both take their mode.

    Returns:
        The program; its `.module()` is callable.
    """
    _check(model, actor, path)
    device, spaces = model.placement[0], (model.obs_space, model.action_space)
    is_first = torch.zeros(_ROWS, dtype=torch.bool, device=device)
    inputs = *(space.example(_ROWS, device=device) for space in spaces), is_first
    fields = _state_names(model.initial(1))
    names = [*_names(model.obs_space, "obs"), *_names(model.action_space, "prev_action")]
    names += ["is_first", *fields]
    outputs = _names(model.action_space, "action") if actor else []
    outputs += [f"next_{name}" for name in fields]
    return _export(_Step(model, actor, sample), model, inputs, path, names, outputs)


def export_rollout(
    model: Model, horizon: int, path: PathLike | None = None, *, goal: Collection[str] | bool = True
) -> torch.export.ExportedProgram:
    """Export what a planner needs: `imagine` under the mode, and the cost of a goal at each step.

    The graph maps `(actions, goal, *state)` to a dict of "features", "cost", and any "reward" and
    "alive", each `(batch, horizon, ...)`. The state is `export_step`'s, with a row for each plan.
    In ONNX the inputs are called "actions/<key>", "goal/<key>" and "state/<field>".

    Args:
        path: As for `export_step`.
        goal: The keys that a goal has. By default all; with False it is `{}`, and has no cost.
    """
    _check(model, None, path)
    space, device = model.obs_space, model.placement[0]
    keys = [key for key in space.leaves if goal is True and key not in model.conditions]
    space.require(keys := keys if isinstance(goal, bool) else list(goal), "goal")
    blank = space.flatten(space.example(_ROWS, device=device))
    target = space.unflatten({key: blank[key] for key in keys}) if keys else {}
    inputs = model.action_space.example(_ROWS, as_size(horizon, "horizon"), device=device), target
    names = [f"goal/{key}".removesuffix("/") for key, _ in listed_leaves(space) if key in keys]
    names += [f"state/{name}" for name in _state_names(model.initial(1))]
    graph = _Rollout(model)
    with torch.no_grad():
        outputs = list(graph.eval()(*inputs, *pytree.tree_leaves(model.initial(_ROWS))))
    return _export(
        graph, model, inputs, path, _names(model.action_space, "actions") + names, outputs
    )


def _export(
    graph: nn.Module,
    model: Model,
    inputs: tuple[object, ...],
    path: PathLike | None,
    names: list[str],
    outputs: list[str],
) -> torch.export.ExportedProgram:
    """`graph` takes `inputs`, and then the tensors of a state."""
    for module in graph.requires_grad_(False).eval().modules():
        if isinstance(module, FastModule):
            module.fast = False
        getattr(module, "_prepare_export", lambda: None)()
    state = tuple(x.detach().clone() for x in pytree.tree_leaves(model.initial(_ROWS)))
    batch = {0: torch.export.Dim("batch")}
    shapes = pytree.tree_map_only(Tensor, lambda _: batch, (*inputs, state))
    program = torch.export.export(graph, (*inputs, *state), dynamic_shapes=shapes)
    if path is None:
        return program
    with atomic_path(path) as temporary, open(temporary, "wb") as file:
        if Path(path).suffix == ".pt2":
            torch.export.save(program, file)
            return program
        converted = torch.onnx.export(
            program, input_names=names, output_names=outputs, dynamo=True, verbose=False
        )
        proto = required(converted, "torch.onnx.export", "model_proto")
        for value in (*proto.graph.input, *proto.graph.output):
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
        file.write(proto.SerializeToString())
    return program
