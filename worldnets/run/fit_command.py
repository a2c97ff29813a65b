"""`worldnets fit` and `worldnets demo`: a model on recorded episodes or on random play."""

import dataclasses
import json
import time
from argparse import Namespace
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from worldnets._base.files import atomic_path
from worldnets._base.text import file_stems
from worldnets.core.model import Model
from worldnets.evaluation import Report, diagnose, evaluate, plots
from worldnets.fast import accelerate
from worldnets.io import load
from worldnets.run import setup, sources
from worldnets.run.folder import RunFolder, newest
from worldnets.run.journal import Journal
from worldnets.run.loops import fit
from worldnets.run.work import updates_within
from worldnets.training import numel
from worldnets.training.recipe import Recipe

_DEFAULTS = {"frames": 7000, "context": 5, "horizon": 15, "stride": 1, "hide": []}
_DEFAULTS |= dict.fromkeys((*sources.READING, "resize", "seconds"))
_TINY_SECONDS = 900  # a tiny model that needs longer is not what its user waits for
_CHECKS, _CHECK_WINDOWS = 4, 32  # evaluations on the way, and their size


def run(given: Mapping[str, Any]) -> bool:
    """Whether it came to its end."""
    started, given = time.monotonic(), dict(given)
    if "source" not in given and not given.get("resume"):
        raise ValueError("Name the episodes to fit, or a Gymnasium id to play at random.")
    if sources.is_recorded(source := given.get("source", "")) and source:
        given["source"] = str(Path(source).expanduser().resolve(strict=True))
    path = setup.choose_folder(given, f"fit-{Path(source).name}", "dreamer_v3")
    args = setup.resolve(given, _DEFAULTS, path)
    with RunFolder(path) as folder:
        setup.resolve(given, _DEFAULTS, path)  # again, now that no other process can start here
        data, saved = sources.read(args, path), newest(path) if args.resume else None
        _keep_split(args, data)
        window = min(sources.usual_window(x, args.context + args.horizon) for x in data[:2])
        context = (
            args.context
            if window == args.context + args.horizon
            else min(args.context, window // 2)
        )
        model = accelerate(
            (load(path) if saved else _new_model(args, data)).to(args.device), args.accelerate
        )
        if "updates" in given and "seconds" not in given:
            args.seconds = None
        recipe = setup.with_flags(model.recipe, args)
        if "updates" not in (vars(args) | args.changes) and (args.seconds or args.size == "tiny"):
            affordable = updates_within(args.seconds or _TINY_SECONDS, model, recipe)
            recipe = dataclasses.replace(recipe, updates=min(recipe.updates, affordable))
        optimizer = recipe.make_optimizer(model)
        journal = Journal(
            folder,
            model,
            optimizer,
            data.train,
            keeps_replay=False,
            save_every=args.save_every,
            seconds=args.seconds,
        )
        if saved:
            journal.restore(saved[0])
        folder.write_settings(setup.settings_of(args, recipe))
        print(f"{args.model}: {numel(model):,} parameters on {args.device}")

        def score(windows: int) -> Report:
            report = evaluate(
                model,
                data.held_out,
                context,
                window - context,
                windows,
                probe=windows > _CHECK_WINDOWS,
            )
            journal.write({f"held_out/{key}": report.ratio(key) for key in report.errors})
            return report

        checks = [
            i / _CHECKS for i in range(1, _CHECKS) if i / _CHECKS > journal.done(recipe.updates)
        ]

        def check(done: float) -> None:
            if checks and checks[0] <= done < 1:
                checks.pop(0)
                score(_CHECK_WINDOWS)

        journal.on_step = check
        with closing(journal):
            with journal.running():
                fit(model, data.train, recipe, optimizer=optimizer, progress=journal)
            if journal.stopped:
                print(f"Saved {journal.updates:,} updates. Continue with: --resume --logdir {path}")
                return False
            print(report := score(256))
        _write(
            report,
            journal,
            Path(args.source).name if sources.is_recorded(args.source) else args.source,
            path,
        )
        trained_on = evaluate(model, data.train, context, window - context, 128, probe=False)
        findings = "\n".join(f"- {x.text}" for x in diagnose(report, trained_on, data.has_action))
        _write_text(path / "diagnosis.txt", findings)
    seconds = time.monotonic() - started
    print(f"Trained for {journal.updates:,} updates, and wrote {path} in {seconds:.0f} s")
    print(f"\nDiagnosis\n{findings}")
    return True


def _keep_split(args: Namespace, data: sources.Data) -> None:
    """A run that went on with other episodes could be tested on those that it had trained on."""
    if sources.is_recorded(args.source):
        found = sources.digest(data)
        if vars(args).setdefault("split", found) != found:
            raise ValueError(
                f"The episodes in {args.source} have changed since this run began. Restore them, "
                "or start another run with --logdir."
            )


def _new_model(args: Namespace, data: sources.Data) -> Model:
    """One that learns without a decoder gets one too, which only looks on, for the pictures."""
    heads = {"reward": data.has_reward, "continuation": data.has_terminal, "decoder": True}
    space = sources.observed_space(data.train, args.hide)
    return setup.build_model(args, space, data.train.action_space, Recipe, **heads)


def _write(report: Report, journal: Journal, source: str, folder: Path) -> None:
    """The errors as JSON and as a plot, the losses, and a strip and a GIF of each observed key."""
    errors = {key: {k: x.tolist() for k, x in each.items()} for key, each in report.errors.items()}
    _write_text(folder / "report.json", json.dumps(errors, indent=1))
    if report.embedding is not None:
        _write_text(folder / "embedding.json", json.dumps(report.embedding._asdict(), indent=1))
    report.plot().save(folder / "errors.png")
    names = dict.fromkeys(
        k for record in journal.records for k in record if k.startswith(("loss", "held_out"))
    )
    caption = "held_out: the prediction's error over the better trivial baseline's."
    plots.history(
        {name: journal.series(name) for name in names}, "Losses", caption, "updates"
    ).save(folder / "losses.png")
    keys = [key for key in errors if key.startswith("obs")] or list(errors)
    labels = [f"{source} {key.removeprefix('obs/')}" if len(keys) > 1 else source for key in keys]
    for key, label, name in zip(
        keys, labels, file_stems(labels, ["errors", "losses"]), strict=True
    ):
        stem, title = folder / name, f"{label}, held-out episodes"
        report.draw(key, title=title).save(f"{stem}.png")
        report.draw(key, title=title, animated=True).save(f"{stem}.gif")


def _write_text(path: Path, text: str) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(f"{text}\n", "utf-8")
