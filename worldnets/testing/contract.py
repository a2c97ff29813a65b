"""The checks."""

import copy
import importlib.util
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from worldnets._base.private import pytree
from worldnets._base.states import features_of, lead_of, select, stack, unfold
from worldnets.agents import Actor, Dreamer
from worldnets.agents.agent import agent_class
from worldnets.core.model import Model
from worldnets.io import export_step, load, save
from worldnets.layers.base import evaluating, keeping_random_state
from worldnets.layers.inspection import summary
from worldnets.observations.actions import action_width, decode_actions
from worldnets.planning import CEM, MPPI
from worldnets.spaces import Discrete, Image, Schema
from worldnets.spaces.batch import Batch
from worldnets.spaces.specs import Spec
from worldnets.spaces.values import torch_dtype

Check = Callable[[Model], None]
CHECKS: dict[str, Check] = {}

_ROWS, _LENGTH, _EVERY = 4, 6, slice(None)


def check_model(model: Model, skip: Collection[str] = ()) -> None:
    """Run every check of `CHECKS`, each on a copy of `model`. An AssertionError lists the failures.

    Args:
        model: On the CPU. Small sizes are quickest.
        skip: The names of checks to leave out.
    """
    if not isinstance(model, Model) or set(skip) - CHECKS.keys():
        raise ValueError(
            f"Expected a wn.Model, and names from {list(CHECKS)} to skip; got "
            f"{type(model).__name__} and {skip}."
        )
    failures = {}
    for name in (name for name in CHECKS if name not in skip):
        try:
            run_check(name, model)
        except Exception as error:
            failures[name] = error
    if failures:
        lines = [f"{name}: {CHECKS[name].__doc__}\n  {x!r}" for name, x in failures.items()]
        raise AssertionError("\n".join(lines)) from next(iter(failures.values()))


def run_check(name: str, model: Model) -> None:
    """One of `CHECKS`, seeded, on a copy in eval mode whose weights have left their start."""
    with keeping_random_state(model), torch.no_grad():
        torch.manual_seed(0)
        model = copy.deepcopy(model).eval()
        for weight in model.parameters():  # zero layers would hide mistakes
            weight.add_(0.05 * torch.randn_like(weight))
        CHECKS[name](model)


def random_batch(model: Model, rows: int = _ROWS, length: int = _LENGTH) -> Batch:
    """Valid random steps. Every sequence starts an episode, and the first starts another."""
    first = (torch.arange(length) == 0).repeat(rows, 1)
    first[0, length // 2] = True
    leaves = {k: _random(spec, rows, length) for k, spec in model.obs_space.leaves.items()}
    return {
        "obs": model.obs_space.unflatten(leaves),
        "prev_action": _actions(model.action_space, rows, length),
        "reward": torch.randn(rows, length),
        "is_first": first,
        "is_terminal": first.roll(-1, 1) & _predicts_ends(model),
    }


def _predicts_ends(model: Model) -> bool:
    with torch.no_grad(), evaluating(model):
        actions = model.action_space.example(1, 1, device=model.placement[0])
        return model.imagine(model.initial(1), actions, sample=False).alive is not None


def _random(spec: Spec, *lead: int) -> Tensor:
    if isinstance(spec, Discrete):
        return _actions(Schema(spec), *lead)
    if isinstance(spec, Image) and spec.dtype in ("uint8", "bool"):
        high = spec.high if spec.dtype == "uint8" else 1
        return torch.randint(high + 1, (*lead, *spec.shape)).to(torch_dtype(spec))
    return torch.randn(*lead, *spec.shape).abs().to(torch_dtype(spec))


def _actions(space: Schema, *lead: int) -> Any:
    return decode_actions(space, 2 * torch.rand(*lead, action_width(space)) - 1)


def _steps(model: Model) -> tuple[Any, Any, Tensor]:
    batch = random_batch(model)
    return batch["obs"], batch["prev_action"], batch["is_first"]


def _same(found: object, wanted: object) -> None:
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=2e-4)


def _expect(holds: object, message: str) -> None:
    if not holds:
        raise AssertionError(message)


def _check(function: Check) -> Check:
    CHECKS[function.__name__] = function
    return function


@_check
def shapes(model: Model) -> None:
    """Features are `(B, T, feature_dim)`, rewards `(B, H)`, and decoded keys as in the space."""
    obs, actions, first = _steps(model)
    seen = model.observe(obs, actions, first)
    ahead = model.imagine(seen.last, actions)
    for each in seen, ahead:
        _same(each.features.shape, (_ROWS, _LENGTH, model.feature_dim))
        _same(features_of(each.last), each.features[:, -1])
        for x in each.reward, each.alive:
            _expect(x is None or x.shape == first.shape, "`reward` and `alive` must be (B, T).")
    truth = model.obs_space.flatten(obs)
    for key, decoded in model.obs_space.flatten(model.decode(ahead.features), partial=True).items():
        _same(decoded.mode.shape, truth[key].shape)


@_check
def stepping_equals_observing(model: Model) -> None:
    """Steps one by one, and two chunks with a carried state, give what the whole sequence does."""
    steps, states = _steps(model), [None]
    whole = model.observe(*steps, sample=False).features
    for t in range(_LENGTH):
        states.append(model.step(*select(steps, _EVERY, t), states[-1], sample=False))
    _same(features_of(stack(states[1:], 1)), whole)
    start = model.observe(*select(steps, _EVERY, slice(2)), sample=False).last
    _same(
        model.observe(*select(steps, _EVERY, slice(2, None)), start, sample=False).features,
        whole[:, 2:],
    )


@_check
def resets_cut(model: Model) -> None:
    """After `is_first`, neither the earlier state nor that step's action matters."""
    obs, actions, first = _steps(model)
    fresh = model.observe(obs, actions, first, sample=False)
    other = _actions(model.action_space, _ROWS, _LENGTH)
    for leaf, own in zip(pytree.tree_leaves(other), pytree.tree_leaves(actions), strict=True):
        leaf[~first] = own[~first]
    again = model.observe(obs, other, first, fresh.last, sample=False)
    _same(again.features, fresh.features)
    ahead = [model.imagine(x.last, actions, sample=False).features for x in (again, fresh)]
    _same(*ahead)
    second = select((obs, actions, first), slice(1), slice(_LENGTH // 2, None))
    _same(model.observe(*second, sample=False).features, fresh.features[:1, _LENGTH // 2 :])


@_check
def leading_dimensions(model: Model) -> None:
    """`initial`, `step` and `rollout` take any leading dimensions, and rows never mix."""
    step = select(_steps(model), _EVERY, 0)
    rows = model.step(*step, sample=False)
    _same(lead_of(model.initial(2, 3)), (2, 3))
    _same(features_of(model.step(*select(step, 1), sample=False)), features_of(rows)[1])
    grid = model.step(*unfold(step, (2, 2)), sample=False)
    _same(features_of(grid).flatten(0, 1), features_of(rows))
    ahead = model.rollout(grid, lambda _: _actions(model.action_space, 2, 2), 3)
    _same(ahead.features.shape, (2, 2, 3, model.feature_dim))


@_check
def rollouts_equal_imagining(model: Model) -> None:
    """A rollout, a search, and `imagine` in two parts all give what `imagine` does."""
    start = model.observe(*_steps(model), sample=False).last
    rolled = model.rollout(start, lambda _: _actions(model.action_space, _ROWS), 4, sample=False)
    whole = model.imagine(start, rolled.actions, sample=False)
    _same(rolled[:1] + rolled[2:4], whole[:1] + whole[2:4])
    half = model.imagine(start, select(rolled.actions, _EVERY, slice(2)), sample=False)
    rest = model.imagine(half.last, select(rolled.actions, _EVERY, slice(2, None)), sample=False)
    _same(rest.features, whole.features[:, 2:])
    plans = stack([_actions(model.action_space, _ROWS, 4), rolled.actions], 1)
    searched = model.imagine_plans(start, plans, sample=False)
    _same(select(searched[:1] + searched[2:4], _EVERY, 1), whole[:1] + whole[2:4])


@_check
def generators_decide(model: Model) -> None:
    """In eval mode, all noise comes from `generator`, and `sample=False` draws none."""
    batch = random_batch(model)

    def results(**draw: Any) -> object:
        seen = model.observe(batch["obs"], batch["prev_action"], batch["is_first"], **draw)
        return model.imagine(seen.last, batch["prev_action"], **draw).features, model(
            batch, **draw
        ).loss

    _same(*(results(generator=torch.Generator().manual_seed(1)) for _ in range(2)))
    _same(*(results(sample=False) for _ in range(2)))


@_check
def training(model: Model) -> None:
    """The loss is a finite scalar, reaches every weight, and falls under `make_optimizer`."""
    batch, optimizer, losses = random_batch(model), model.make_optimizer(3e-4), []
    with torch.enable_grad():  # a first backward pass sets how far a sequence model looks back
        model.train()(batch).loss.backward()
    for _ in range(4):
        torch.manual_seed(0)
        optimizer.zero_grad()
        with torch.enable_grad():
            losses.append(model.train()(batch).loss)
            losses[-1].backward()
        optimizer.step()
    idle = [name for name, x in model.named_parameters() if x.requires_grad and x.grad is None]
    _expect(not idle, f"No gradient reaches {idle}.")
    _expect(losses[-1].shape == () and losses[-1] < losses[0], f"The loss went {losses}.")


def _unchanged(module: nn.Module, before: dict[str, Tensor], cause: str) -> None:
    changed = [name for name, x in module.state_dict().items() if not x.equal(before[name])]
    _expect(not changed, f"{cause} changed {changed}.")


@_check
def only_training_changes(model: Model) -> None:
    """In training mode, validating, observing, planning and acting leave all as it was."""
    batch = random_batch(model, length=_LENGTH + 2)
    steps = batch["obs"], batch["prev_action"], batch["is_first"]
    agent = agent_class(model.agent_recipe)(model) if model.has_reward else None
    whole = (agent or model).train()
    before, modes = copy.deepcopy(whole.state_dict()), [x.training for x in whole.modules()]
    whole(batch)
    _unchanged(whole, before, "A loss under no_grad")
    state = model.step(*select(steps, _EVERY, 0))
    CEM(model, horizon=2, candidates=4, elites=2, iterations=1)(state, goal=select(steps[0], 0, 0))
    if agent is not None:
        agent.act(*select(steps, slice(1), 0))
    _unchanged(whole, before, "Acting")
    _same([x.training for x in whole.modules()], modes)


@_check
def frozen_parts_stay(model: Model) -> None:
    """A part that takes no gradients keeps its buffers too, while the rest trains."""
    parts = [part for part in model.train().children() if any(True for _ in part.parameters())]
    for part in [*(x for x in parts if any(True for _ in x.buffers())), model]:
        flags = [(weight, weight.requires_grad) for weight in part.parameters()]
        before = copy.deepcopy(part.requires_grad_(False).state_dict())
        with torch.enable_grad():
            if (loss := model(random_batch(model)).loss).requires_grad:
                loss.backward()
        _unchanged(part, before, f"Training with a frozen {type(part).__name__}")
        for weight, flag in flags:
            weight.requires_grad_(flag)


@_check
def saving(model: Model) -> None:
    """`wn.save` and `wn.load` give a model that computes the same."""
    batch, blank = random_batch(model), copy.deepcopy(model)
    for weight in blank.parameters():
        weight.zero_()
    with tempfile.TemporaryDirectory() as folder:
        save(model, path := Path(folder, "model.safetensors"))
        loaded = load(path, into=blank)
    _same(loaded(batch, sample=False).loss, model(batch, sample=False).loss)


@_check
def summaries(model: Model) -> None:
    """`wn.summary` counts every weight."""
    if importlib.util.find_spec("torchinfo"):
        _same(summary(model).total_params, sum(x.numel() for x in model.parameters()))


@_check
def export(model: Model) -> None:
    """The exported step equals `step`, at another batch size than it was traced with."""
    steps, actor = _steps(model), Actor.from_preset(model, model.action_space)
    before, step = model.observe(*steps, sample=False).last, select(steps, _EVERY, 1)
    _, *found = export_step(model, actor).module()(*step, *pytree.tree_leaves(before))
    _same(found, pytree.tree_leaves(model.step(*step, before, sample=False)))


@_check
def planning(model: Model) -> None:
    """Both planners give valid actions, for a goal and for any reward."""
    obs, actions, first = _steps(model)
    state = model.observe(obs, actions, first).last
    for kind in CEM, MPPI:
        planner = kind(model, horizon=2, candidates=6, elites=2, iterations=2)
        for goal in [
            select(obs, _EVERY, 0),
            select(obs, 0, 0),
            *([None] if model.has_reward else []),
        ]:
            action, _ = planner(state, goal=goal)
            _same(model.action_space.tensors(action)[1], (_ROWS,))


@_check
def dreaming(model: Model) -> None:
    """If the model predicts rewards, `wn.Dreamer` trains an actor and a critic in it."""
    if model.has_reward:
        agent = Dreamer(model, horizon=2).train()
        with torch.enable_grad():
            agent(random_batch(model)).loss.backward()
        grads = [x.grad for x in agent.parameters() if x.requires_grad]
        _expect(
            all(x is not None and x.isfinite().all() for x in grads), "A gradient is not finite."
        )
