"""What an evaluation says about a model, in plain words, and what to try."""

import math
from typing import NamedTuple

from worldnets.evaluation.report import USES_ACTIONS, Report, share

_CLEARLY = 0.9  # an error below this fraction of the baseline's is more than noise
_COPIED = 1e-9  # and below this, the features are the observation itself


class Finding(NamedTuple):
    """Its `kind` is "predicts", "loses", "blurs", "constant", "not finite", "only reconstructs",
    "overfits", "ignores actions" or "collapsed"."""

    kind: str
    key: str | None
    text: str


def diagnose(
    held_out: Report, trained_on: Report | None = None, has_actions: bool = True
) -> list[Finding]:
    """The findings for each key, and then those about the whole model.

    Args:
        held_out: From `wn.evaluate`, on episodes that the model never saw.
        trained_on: The same on its training episodes, to tell whether it overfits.
        has_actions: False for data without actions.
    """
    own = {key: trained_on.ratio(key) for key in held_out.errors} if trained_on else {}
    own = {key: x for key, x in own.items() if held_out.ratio(key) > max(1.5 * x, x + 0.15)}
    findings = [x for key in held_out.errors for x in _of_key(key, held_out, own)]
    gains = [
        errors["shuffled_actions"] / errors["prediction"]
        for errors in map(held_out.means, held_out.errors)
        if errors["prediction"] > 0
    ]
    if has_actions and gains and max(gains) <= USES_ACTIONS:
        text = (
            "The model ignores the actions: with those of other episodes its error is "
            f"{max(gains):.2f} times as large. Check the data's alignment. If actions follow from "
            "what is seen, as an expert's do, add random play; if each does little, keep every "
            "n-th frame (--stride)."
        )
        findings.append(Finding("ignores actions", None, text))
    embedding = held_out.embedding if "dynamics" in held_out.errors else None
    if embedding is not None and embedding.has_collapsed:
        text = (
            f"The embedding has collapsed: its spread is only {embedding.spread:.2g}, so it is "
            "easy to predict and tells nothing. Give more weight to the loss that spreads it, such "
            "as sigreg_weight, or use a larger batch or a lower rate."
        )
        findings.append(Finding("collapsed", None, text))
    return findings


def _of_key(key: str, held_out: Report, overfitted: dict[str, float]) -> list[Finding]:
    """Only the last has advice. `overfitted` has the ratios of such keys on the training data."""
    errors, ratio = held_out.means(key), held_out.ratio(key)
    name = "the embedding" if key == "dynamics" else repr(key)
    if not math.isfinite(errors["prediction"]):
        text = f"The prediction of {name} is not finite. Lower the rate (--lr)."
        return [Finding("not finite", key, text)]
    if not math.isfinite(ratio):
        text = f"A baseline is exact for {name}, which never changes. Leave it out (--keys)."
        return [Finding("constant", key, text)]
    against = (
        f"both trivial baselines on {name}: its error is {share(ratio)} times the better one's."
    )
    # More training would mend the other faults, but worsen that one.
    more = "Record more episodes" if overfitted else "Train longer (--updates)"
    advice = None
    if blur := held_out.blur(key):
        text = (
            f"The reconstruction of {name} is barely better than the mean frame, at {blur:.2f} "
            f"times its error. The prediction has {ratio:.2f} times the better trivial baseline's."
        )
        findings, advice = [Finding("blurs", key, text)], f"{more}."
    elif ratio < 1:
        findings = [Finding("predicts", key, f"The model beats {against}")]
    else:
        findings, advice = [Finding("loses", key, f"The model does not beat {against}")], f"{more}."
    seen = errors["reconstruction"] * ratio / max(errors["prediction"], 1e-300)
    if key.startswith("obs") and ratio > _CLEARLY and seen < 0.5:
        sees = f"reconstructs {name}, at {share(seen)} times that error"
        sees = sees if seen > _COPIED else f"sees all of {name}"
        text = f"It {sees}, but does not predict it."
        findings.append(Finding("only reconstructs", key, text))
        advice = f"{more}, or add the keys that tell what happens next."
    if key in overfitted:
        text = (
            f"It overfits {name}: that ratio is {share(overfitted[key])} on its training episodes."
        )
        findings.append(Finding("overfits", key, text))
        advice = f"{more}."
    *others, last = findings
    return [*others, last._replace(text=f"{last.text} {advice}") if advice else last]
