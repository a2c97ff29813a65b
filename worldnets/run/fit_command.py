"""`worldnets fit` and `worldnets demo`: a model on recorded episodes or on random play."""

import dataclasses
import time
from argparse import Namespace
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from worldnets.core.direct import Direct
from worldnets.core.model import Model
from worldnets.evaluation import Report, diagnose, evaluate, plots
from worldnets.fast import accelerate
from worldnets.io import load
from worldnets.run import cache, choices, pages, setup, sources
from worldnets.run.folder import newest
from worldnets.run.journal import Journal
from worldnets.run.loops import fit
from worldnets.run.team import Team
from worldnets.run.work import updates_within
from worldnets.training import numel
from worldnets.training.recipe import Recipe

DEFAULTS = {"frames": 7000, "context": 5, "horizon": 15, "stride": 1, "hide": [], "cache": True}
DEFAULTS |= dict.fromkeys((*sources.READING, "resize", "seconds", "init", "freeze"))
_TINY_SECONDS = 720  # with reading and reporting, a quarter of an hour
_CHECKS, _CHECK_WINDOWS = 4, 32  # evaluations on the way, and their size


def run(given: Mapping[str, Any], team: Team) -> bool:
    """Whether it came to its end."""
    started, given = time.monotonic(), dict(given)
    if "source" not in given and not given.get("resume"):
        raise ValueError("Name the episodes to fit, or a Gymnasium id to play at random.")
    if "source" in given:
        given["source"] = sources.resolved(given["source"])
    path = setup.choose_folder(given, f"fit-{Path(given.get('source', '')).name}", "dreamer_v3")
    with setup.opened(given, DEFAULTS, path, team) as (args, folder):
        saved = newest(path) if args.resume else None
        model, data = _model_and_data(args, given, path, is_resumed=bool(saved))
        accelerate(model.to(args.device), args.accelerate)
        recipe = _recipe(args, given, model)
        window = sources.window(data, args.context, args.horizon)
        optimizer = recipe.make_optimizer(model)
        saving = {"save_every": args.save_every, "seconds": args.seconds}
        learn = setup.make_learner(args, model, optimizer, team)
        journal = Journal(
            folder, model, optimizer, data.train, keeps_replay=False, team=team, **saving
        )
        journal.start(saved and saved[0], args.seed)
        if team.leads:
            folder.write_settings(setup.settings_of(args, recipe))
        print(f"{args.model}: {numel(model):,} parameters on {args.device}", flush=True)

        def score(windows: int, probe: bool = False) -> Report:
            report = evaluate(model, data.held_out, *window, windows, probe=probe)
            journal.write({f"held_out/{key}": report.ratio(key) for key in report.errors})
            return report

        def check(_: float) -> None:
            if (
                journal.steps % max(recipe.updates // _CHECKS, 1) == 0
                and journal.done(recipe.updates) < 0.9
            ):
                score(_CHECK_WINDOWS)

        journal.on_step = check
        with closing(journal):
            with journal.running():
                features = cache.features_folder(data.cache, model)
                fit(
                    model,
                    data.train,
                    recipe,
                    optimizer=optimizer,
                    progress=journal,
                    learn=learn,
                    cache=features,
                )
            if journal.stopped:
                print(f"Saved {journal.updates:,} updates. Continue with: --resume --logdir {path}")
                return False
            if not team.leads:
                return True
            # The features of a direct model are the observations, which need no probe.
            print(report := score(256, bool(args.hide) or not isinstance(model, Direct)))
        trained_on = evaluate(model, data.train, *window, 128, probe=False)
        findings = [x.text for x in diagnose(report, trained_on, data.has_action)]
        _write(report, findings, journal, setup.settings_of(args, recipe))
    seconds = time.monotonic() - started
    print(f"Trained for {journal.updates:,} updates, and wrote {path} in {seconds:.0f} s")
    print("\nDiagnosis", *(f"- {x}" for x in findings), sep="\n")
    return True


def _model_and_data(
    args: Namespace, given: Mapping[str, Any], path: Path, is_resumed: bool
) -> tuple[Model, sources.Data]:
    start = None if is_resumed or not args.init else choices.starting_model(args, given)
    data = sources.read(args, path, is_open=not (is_resumed or start or "model" in given))
    # A run that went on with other episodes could be tested on those that it had trained on.
    if (
        sources.is_recorded(args.source)
        and vars(args).setdefault("split", found := sources.digest(data)) != found
    ):
        raise ValueError(
            f"The episodes in {args.source} have changed since this run began. Restore them, or "
            "start another run with --logdir."
        )
    if is_resumed:
        model = load(path)
    elif start is not None:
        model = choices.adapted(start, args, data)
    else:
        choices.complete(args, given, data)
        # One that learns without a decoder gets one too, which only looks on, for the pictures.
        heads = {"reward": data.has_reward, "continuation": data.has_terminal, "decoder": True}
        spaces = sources.observed_space(data.train, args.hide), data.train.action_space
        parts = {"data": data.train, "conditions": args.conditions}
        model = setup.build_model(args, *spaces, Recipe, parts, **heads)
    choices.freeze(model, args.freeze or ())
    return model, data


def _recipe(args: Namespace, given: Mapping[str, Any], model: Model) -> Recipe:
    if "updates" in given and "seconds" not in given:
        args.seconds = None
    recipe = setup.with_flags(model.recipe, args)
    if "updates" in (vars(args) | args.changes) or not (args.seconds or args.size == "tiny"):
        return recipe
    affordable = updates_within(args.seconds or _TINY_SECONDS, model, recipe)
    return dataclasses.replace(recipe, updates=min(recipe.updates, affordable))


def _write(
    report: Report, findings: list[str], journal: Journal, settings: Mapping[str, Any]
) -> None:
    folder, source = journal.folder.path, sources.short_name(settings["source"])
    pictures = pages.write_report(report, source, "held-out episodes", folder)
    names = dict.fromkeys(
        k for x in journal.records for k in x if k.startswith(("loss", "held_out"))
    )
    caption = "held_out: the prediction's error over the better trivial baseline's."
    losses = plots.history({k: journal.series(k) for k in names}, "Losses", caption, "updates")
    losses.save(folder / "losses.png")
    pages.write_text(folder / "diagnosis.txt", "\n".join(f"- {x}" for x in findings))
    shown = {
        **settings,
        "source": source,
        "split": None,
        "init": settings["init"] and Path(settings["init"]).name,
    }
    pages.write_page(
        folder, f"{settings['model']} on {source}", findings, report, [*pictures, losses], shown
    )
