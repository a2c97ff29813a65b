"""`worldnets inspect`: what a dataset, a checkpoint or a run holds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from worldnets._base.hub import local_path
from worldnets._base.text import printable
from worldnets.core.saveable import KINDS, SPACES, Description, Saveable, spaces_of
from worldnets.io import load
from worldnets.io.checkpoint import describe_file, is_checkpoint
from worldnets.layers.inspection import summary
from worldnets.replay import EpisodeFolder
from worldnets.run.folder import newest, read_metrics, read_settings
from worldnets.run.sources import reading_options
from worldnets.run.team import Team


def run(given: Mapping[str, Any], team: Team) -> bool:
    """Print it."""
    path = local_path(given["path"], "dataset")
    path.stat()  # for Python's own error about a missing file
    if path.is_dir() and (settings := read_settings(path)) is not None:
        _run(path, settings)
    elif path.is_file() and is_checkpoint(path):
        _checkpoint(path)
    else:
        folder = EpisodeFolder(path, **reading_options(given))
        print(folder, "Ranges", _table(folder.ranges()), sep="\n")
    return True


def _run(path: Path, settings: Mapping[str, Any]) -> None:
    is_fit, saved = settings["command"] == "fit", newest(path)
    unit, source = ("updates", "source") if is_fit else ("steps", "env")
    model = f"{settings['model']} ({settings['size']})"
    print(printable(f"{path}: {settings['command']} {model} on {settings[source]}"))
    done = f"{saved[0]['steps']:,}" if saved else "none"
    print(f"Saved at {done} of {settings[unit]:,} {unit}.")
    latest = {
        name: f"{x:.4g} at {record['step']:,}"
        for record in read_metrics(path)
        for name, x in record.items()
        if name != "step" and isinstance(x, float)
    }
    print("Latest scores", _table(latest), sep="\n")
    if (path / "diagnosis.txt").exists():
        print("Diagnosis", (path / "diagnosis.txt").read_text("utf-8"), sep="\n", end="")


def _checkpoint(path: Path) -> None:
    description = describe_file(path)
    if description is not None:
        _describe(description, str(path))
    if description is None or not (
        description.get("own_parts") or description["kind"] not in KINDS
    ):
        found = load(path)
        for module in found.values() if isinstance(found, dict) else [found]:
            if description is None:
                _describe(module.describe(), str(path))
            print(summary(module, depth=2))


def _describe(description: Description, title: str) -> None:
    spaces = spaces_of(description) if description.keys() & SPACES else {}
    print(f"{title}: {description['kind']}", _table(spaces | description["config"]), sep="\n")
    for name in KINDS.get(description["kind"], Saveable)._saved_parts:
        _describe(description[name], name)


def _table(rows: Mapping[str, object]) -> str:
    width = max(map(len, rows), default=0)
    lines = [f"  {name:{width}}  {value}" for name, value in rows.items()]
    return "\n".join(map(printable, lines))
