"""The result of an evaluation, in words and in pictures."""

import importlib.util
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from worldnets._base.text import printable
from worldnets.core.model import Model
from worldnets.evaluation.embedding import Embedding
from worldnets.evaluation.forecast import Forecast, forecast
from worldnets.evaluation.picture import Picture, Scene
from worldnets.layers.base import unwrap
from worldnets.spaces import Discrete, Image
from worldnets.spaces.batch import Batch

USES_ACTIONS = 1.1  # the least factor by which shuffled actions must raise the error


def share(ratio: float) -> str:
    """With two decimals, or more if those would show 0."""
    return f"{ratio:.2f}" if ratio >= 0.005 else f"{ratio:.1g}"


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What `wn.evaluate` returns. Printing it gives a table; the pictures need an extra."""

    errors: dict[str, dict[str, Tensor]]
    """By the names of `out.losses`, then by "prediction", "reconstruction", "shuffled_actions",
    "last_value" and "mean_value": the `(horizon,)` error at each step."""
    context: int
    horizon: int
    windows: int
    _shown: dict[str, Forecast]
    embedding: Embedding | None = None
    """Its spread, its rank and what a probe finds in it, if it was probed."""
    quality: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """For each camera, the prediction's "psnr" and "ssim" at each step."""

    def means(self, key: str) -> dict[str, float]:
        """The five errors of `key`, averaged over the steps."""
        return {kind: float(errors.mean()) for kind, errors in self.errors[key].items()}

    def ratio(self, key: str) -> float:
        """The prediction's error over the better trivial baseline's. Below 1 beats both."""
        mean = self.means(key)
        baseline = min(mean["last_value"], mean["mean_value"])
        return mean["prediction"] / baseline if baseline else math.inf

    def blur(self, key: str) -> float | None:
        """An image's reconstruction error over the mean frame's, if it is barely any better."""
        mean = self.means(key)
        is_image = isinstance(self._shown[key].spec, Image) and mean["mean_value"] > 0
        share = mean["reconstruction"] / mean["mean_value"] if is_image else 0
        return share if share > 0.5 else None

    def draw(
        self, key: str | None = None, *, animated: bool = False, title: str | None = None
    ) -> Picture:
        """Truth, reconstruction and prediction of a few windows: frames for an image, else curves.

        Args:
            key: One of `errors`; by default the first image, or else the first key.
            animated: Make a GIF, not a still.
            title: By default the key.
        """
        key = _choose(self._shown, key)
        spec, truth, reconstruction, (dream, _) = self._shown[key]
        seen = {"Truth": truth.float(), "Reconstruction": reconstruction.float()}
        if torch.allclose(
            seen["Truth"], seen["Reconstruction"], atol=1e-3
        ):  # as in a model with no encoder
            del seen["Reconstruction"]
        dreamt = {"Prediction": _after(reconstruction, dream, self.context)}
        caption = f"The prediction {self._verdict(key)}."
        return draw_scene(Scene(spec, seen, dreamt, self.context, title or key, caption), animated)

    def plot(self) -> Picture:
        """Every key's errors against the horizon."""
        _require_extra()
        from worldnets.evaluation import plots

        return plots.errors(self.errors, "Prediction error", self._method())

    def _method(self) -> str:
        return f"{self.windows} windows: {self.context} steps seen, then {self.horizon} predicted."

    def _verdict(self, key: str) -> str:
        mean, ratio = self.means(key), self.ratio(key)
        error, shuffled = mean["prediction"], mean["shuffled_actions"]
        if not math.isfinite(error):
            return "is not finite"
        if not math.isfinite(ratio):
            return "cannot beat the baselines, since the value never changes"
        quality = "beats both baselines" if ratio < 1 else "does not beat both baselines"
        if ratio < 1 and self.blur(key):
            quality = "is barely better than the mean frame"
        actions = "uses the actions" if shuffled > USES_ACTIONS * error else "ignores the actions"
        factor = f" (shuffled: {shuffled / error:.2f} times the error)" if error else ""
        return f"{quality} ({share(ratio)} of the better one's error), and {actions}{factor}"

    def __repr__(self) -> str:
        rows = [["", *(kind.replace("_", " ") for kind in next(iter(self.errors.values())))]]
        for name, kinds in self.errors.items():
            label = printable(name) + " (missed)" * isinstance(self._shown[name].spec, Discrete)
            rows.append([label, *(f"{errors.mean():.3g}" for errors in kinds.values())])
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        table = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
        verdicts = [f"{printable(name)} {self._verdict(name)}." for name in self.errors]
        verdicts += [
            f"{printable(name)} has a PSNR of {x['psnr'][0]:.1f} dB and an SSIM of "
            f"{x['ssim'][0]:.3f} at step 1, and {x['psnr'][-1]:.1f} dB and {x['ssim'][-1]:.3f} "
            f"at step {self.horizon}."
            for name, x in self.quality.items()
        ]
        verdicts += [] if self.embedding is None else [str(self.embedding)]
        return "\n".join([f"Mean squared error on {self._method()}", *table, *verdicts])


def what_if(
    model: Model,
    start: Batch,
    plans: Mapping[str, object],
    key: str | None = None,
    *,
    animated: bool = False,
    title: str | None = None,
) -> Picture:
    """Draw the predictions that follow one start under different actions.

    Args:
        start: The steps that the model sees, `(B, T, ...)`, as from `replay.sample`.
        plans: Raw actions `(B, H, ...)` by label, all of one length.
        key, animated, title: As for `Report.draw`.
    """
    _require_extra()
    model, context = unwrap(model), start["is_first"].shape[-1]
    leads = {label: model.action_space.tensors(plan)[1] for label, plan in plans.items()}
    if len(set(leads.values())) != 1:
        raise ValueError(f"`plans` must hold actions (B, H, ...) of one shape; got {leads}.")
    results, _ = forecast(model, start, context, plans.values())
    key = _choose(results, key)
    spec, _, reconstruction, dreams = results[key].first(4)
    pairs = zip(plans, dreams, strict=True)
    dreamt = {label: _after(reconstruction, dream, context) for label, dream in pairs}
    caption = "The same start under different actions."
    return draw_scene(Scene(spec, {}, dreamt, context, title or key, caption), animated)


def _choose(results: Mapping[str, Forecast], key: str | None) -> str:
    if key is None:
        return max(results, key=lambda name: isinstance(results[name].spec, Image))
    if key not in results:
        raise ValueError(f"`key` must be one of {list(results)}, got {key!r}.")
    return key


def _after(reconstruction: Tensor, dream: Tensor, context: int) -> Tensor:
    return torch.cat((reconstruction[:, :context], dream), 1).float()


def _require_extra() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("Pictures need an extra: pip install 'worldnets[pictures]'.")


def draw_scene(scene: Scene, animated: bool) -> Picture:
    """Frames for an image, and else curves."""
    _require_extra()
    from worldnets.evaluation import plots, strips

    dreamt = {printable(str(label)): x for label, x in scene.dreamt.items()}
    scene = scene._replace(title=printable(scene.title), dreamt=dreamt)
    if isinstance(scene.spec, Image):
        return (strips.animation if animated else strips.still)(scene, scene.spec)
    return (plots.animation if animated else plots.still)(scene)
