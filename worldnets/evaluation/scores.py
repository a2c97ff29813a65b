"""Open-loop prediction errors, beside the baselines that give them meaning."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from worldnets._base.states import map_tensors, select
from worldnets.core.model import Model
from worldnets.evaluation.embedding import narrowed, survey
from worldnets.evaluation.forecast import Forecast, forecast
from worldnets.evaluation.quality import quality
from worldnets.evaluation.report import Report
from worldnets.evaluation.windows import Windows
from worldnets.layers.base import as_size, unwrap
from worldnets.observations import keys
from worldnets.replay import SequenceReplay
from worldnets.spaces import Discrete, Image, Vector
from worldnets.spaces.specs import Spec

_BATCH_VALUES, _BATCH_ROWS = 2**22, 2**12  # a batch holds at most so many of each, or one window
_MEAN_VALUES = 2**28  # of a larger column, a random share of the rows gives the mean
_SHOWN = 4  # windows kept for the pictures


def evaluate(
    model: nn.Module,
    replay: SequenceReplay,
    context: int = 5,
    horizon: int = 15,
    windows: int = 256,
    seed: int = 0,
    *,
    probe: bool | None = None,
) -> Report:
    """Score what `model` predicts from actions alone. Use a replay of held-out episodes.

    The model sees `context` steps of each window, and then only the actions. It takes the mode of
    every draw. Its training mode and all random states are left as they were.

    Args:
        model: Any `wn.Model`, which may be compiled or wrapped in DistributedDataParallel.
        replay: Gives the windows, each inside one episode, and the mean value.
        context, horizon: Steps seen, and steps predicted.
        windows: How many are drawn, with replacement.
        seed: Of the draws.
        probe: Also measure the embedding, and how well a linear map recovers each vector of the
            replay from the features. By default, for a model that no decoder shapes.

    Returns:
        A `Report`: print it, read its `errors`, or draw it.
    """
    model = unwrap(model)
    if not isinstance(model, Model) or not isinstance(replay, SequenceReplay):
        raise TypeError(
            "wn.evaluate takes a wn.Model and a SequenceReplay; got "
            f"{type(model).__name__} and {type(replay).__name__}."
        )
    context, horizon = as_size(context, "context"), as_size(horizon, "horizon")
    windows, rng = as_size(windows, "windows"), np.random.default_rng(as_size(seed, "seed", 0))
    row_values = sum(math.prod(spec.shape) for spec in model.obs_space.leaves.values())
    batch_size = max(1, min(_BATCH_VALUES // row_values, _BATCH_ROWS) // (context + horizon))

    sums: dict[str, dict[str, Tensor]] = defaultdict(lambda: defaultdict(lambda: torch.zeros(())))
    looks: dict[str, list[dict[str, Tensor]]] = defaultdict(list)
    means: dict[str, Tensor] = {}
    shown: dict[str, Forecast] = {}
    probed: list[tuple[Any, ...]] = []
    source, ahead = Windows(replay, context + horizon, rng), slice(context, None)
    for done in range(0, windows, batch_size):
        drawn, borrowed = source.draw(min(batch_size, windows - done))
        plans = [select(x, slice(None), ahead) for x in (drawn["prev_action"], borrowed)]
        results, (seen, imagined, _) = forecast(model, drawn, context, plans)
        if not model.reconstructs if probe is None else probe:
            leaves = replay.obs_space.flatten(drawn["obs"])
            vectors = {
                replay.obs_space.label(k): x
                for k, x in leaves.items()
                if isinstance(replay.obs_space.leaves[k], Vector)
            }
            probed.append(
                (
                    drawn["index"][:, 0],
                    *map(narrowed, (model.latent(seen), seen, imagined)),
                    vectors,
                )
            )
        for name, result in results.items():
            if not done:
                if name == "dynamics":  # latents are in no replay
                    means[name] = result.truth.mean((0, 1))
                else:
                    means[name] = _mean_value(replay, name, result.spec, rng).to(
                        result.truth.device
                    )
                shown[name] = result.first(_SHOWN)
            if isinstance(result.spec, Image) and result.spec.dtype == "uint8":
                looks[name].append(quality(result.spec, result.dreams[0], result.truth[:, ahead]))
            for kind, guess in _guesses(result, means[name], context).items():
                errors = _errors(result.spec, guess, result.truth[:, context:])
                sums[name][kind] = sums[name][kind] + errors.cpu().double().sum(0)
    means_by_kind = {
        name: {kind: (total / windows).float() for kind, total in totals.items()}
        for name, totals in sums.items()
    }
    embedding = None
    if probed:
        embedding = survey(*map_tensors(lambda *xs: torch.cat(xs), *probed))
    by_step = {
        k: map_tensors(lambda *xs: torch.cat(xs).mean(0).cpu(), *x) for k, x in looks.items()
    }
    return Report(means_by_kind, context, horizon, windows, shown, embedding, by_step)


def _guesses(result: Forecast, mean: Tensor, context: int) -> dict[str, Tensor]:
    return {
        "prediction": result.dreams[0],
        "reconstruction": result.reconstruction[:, context:],
        "shuffled_actions": result.dreams[1],
        "last_value": result.truth[:, context - 1 : context],
        "mean_value": mean,
    }


def _errors(spec: Spec, guess: Tensor, truth: Tensor) -> Tensor:
    """`(B, H)`: the mean squared error, or for a discrete key the share of choices missed."""
    if isinstance(spec, Discrete):
        each = (guess.long() != truth.long()).float()
    else:
        scale = spec.high if isinstance(spec, Image) and spec.dtype == "uint8" else 1
        dtype = torch.promote_types(truth.dtype, torch.float32)
        each = (guess.to(dtype) - truth.to(dtype)).div_(scale).square_()
    return each.reshape(*each.shape[:2], -1).mean(-1)


def _mean_value(replay: SequenceReplay, name: str, spec: Spec, rng: np.random.Generator) -> Tensor:
    """The mean of a column, or for a discrete key the commonest value of each choice."""
    share, count = _MEAN_VALUES / (len(replay) * math.prod(spec.shape)), 0
    total = np.zeros(spec.width if isinstance(spec, Discrete) else spec.shape)
    for rows in replay._column(name):
        if share < 1:
            rows = rows[rng.choice(len(rows), math.ceil(share * len(rows)), replace=False)]
        if isinstance(spec, Discrete):
            for part in torch.from_numpy(rows).split(max(1, _BATCH_VALUES // spec.width)):
                total += keys.one_hot_code(spec, part, torch.float32, name).sum(0).numpy()
        else:
            total += rows.sum(0, dtype=np.float64)
        count += len(rows)
    mean = torch.as_tensor(total / count)
    if isinstance(spec, Discrete):
        return keys.categorical(spec, mean).mode
    return mean if spec.dtype == "float64" else mean.float()
