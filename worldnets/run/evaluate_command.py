"""`worldnets evaluate`: a saved model on any episodes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from worldnets.evaluation import diagnose, evaluate
from worldnets.run import choices, pages, setup, sources
from worldnets.run.fit_command import DEFAULTS
from worldnets.run.folder import read_settings
from worldnets.run.team import Team


def run(given: Mapping[str, Any], team: Team) -> bool:
    """On all episodes, or on the held-out ones if the run was fitted to this source."""
    given = {**given, "source": sources.resolved(given["source"])}
    name, checkpoint = sources.short_name(given["source"]), Path(given["checkpoint"]).expanduser()
    path = setup.choose_folder(given, f"evaluate-{name}", "")
    if read_settings(path) is not None:
        raise ValueError(f"{path} holds a run, with its own report. Choose another --logdir.")
    model = choices.load_model(given["checkpoint"])
    folders = [checkpoint, *checkpoint.parents[2:3]]  # a run's, or that above one of its saves
    trained = next(filter(None, (read_settings(x) for x in folders if x.is_dir())), {})
    is_own = trained.get("source") == given["source"] and sources.is_recorded(given["source"])
    same = {key: trained[key] for key in (*sources.READING, "stride") if is_own and key in trained}
    args = setup.resolve(given := same | given, DEFAULTS | {"size": "its own"}, path)
    choices.read_as(model, args, given)
    path.mkdir(parents=True, exist_ok=True)
    data = sources.read(args, path, held_out=0.2 if is_own else 1)
    if is_own and trained.get("split") not in (None, sources.digest(data)):
        raise ValueError(
            f"The episodes in {args.source} are not those that the run split, so some may be its "
            "training data. Name a folder of other episodes."
        )
    window = sources.window(data, args.context, args.horizon)
    report = evaluate(model.to(args.device), data.held_out, *window, seed=args.seed)
    findings = [x.text for x in diagnose(report, has_actions=data.has_action)]
    episodes = "held-out episodes" if is_own else "all episodes"
    pictures = pages.write_report(report, name, episodes, path)
    shown = {
        "checkpoint": checkpoint.name,
        "source": name,
        "episodes": episodes,
        "stride": args.stride,
    }
    pages.write_page(
        path,
        f"{type(model).__name__} on {name}",
        findings,
        report,
        pictures,
        shown | model.describe()["config"],
    )
    print(
        report,
        f"Scored {episodes}, and wrote {path}",
        "\nDiagnosis",
        *(f"- {x}" for x in findings),
        sep="\n",
    )
    return True
