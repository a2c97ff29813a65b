"""What a command leaves to look at: JSON, pictures, and one page that holds all it needs."""

import base64
import json
from collections.abc import Mapping
from html import escape
from pathlib import Path

from worldnets._base.files import atomic_path
from worldnets._base.text import file_stems, printable
from worldnets.evaluation import Picture, Report

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1f2328; max-width: 1100px; margin: 2em auto;
  padding: 0 1em }
img { max-width: 100%; display: block; margin: 1em 0 }
pre { background: #f6f8fa; padding: 1em; white-space: pre-wrap; overflow-wrap: anywhere;
  font-size: 13px }
td { padding: 0 2em 0 0; vertical-align: top; overflow-wrap: anywhere; font-size: 14px }
"""


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(f"{text}\n", "utf-8")


def write_report(report: Report, source: str, episodes: str, folder: Path) -> list[Picture]:
    """The errors as JSON and as a plot, and a GIF and a strip of each observed key."""
    errors = {
        key: {kind: x.tolist() for kind, x in (each | report.quality.get(key, {})).items()}
        for key, each in report.errors.items()
    }
    write_text(folder / "report.json", json.dumps(errors, indent=1))
    if report.embedding is not None:
        write_text(folder / "embedding.json", json.dumps(report.embedding._asdict(), indent=1))
    keys, pictures = [key for key in errors if key.startswith("obs")] or list(errors), {}
    labels = [f"{source} {key.removeprefix('obs/')}" if len(keys) > 1 else source for key in keys]
    stems = file_stems(labels, ["errors", "losses", "curve"])
    for key, label, stem in zip(keys, labels, stems, strict=True):
        pictures[f"{stem}.gif"] = report.draw(key, title=f"{label}, {episodes}", animated=True)
        pictures[f"{stem}.png"] = report.draw(key, title=f"{label}, {episodes}")
    for name, picture in (pictures := pictures | {"errors.png": report.plot()}).items():
        picture.save(folder / name)
    return list(pictures.values())


def write_page(
    folder: Path,
    title: str,
    findings: list[str],
    table: object,
    pictures: list[Picture],
    settings: Mapping[str, object],
) -> None:
    """`report.html`, which loads nothing and runs nothing."""

    def text(value: object) -> str:
        return escape("\n".join(map(printable, str(value).split("\n"))))

    images = [
        f'<img alt="" src="data:image/{x._format};base64,{base64.b64encode(x._encode()).decode()}">'
        for x in pictures
    ]
    rows = [f"<tr><td>{text(name)}<td>{text(x)}" for name, x in settings.items() if x is not None]
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{text(title)}</title>',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}"><style>{_STYLE}</style>',
        f"<h1>{text(title)}</h1><h2>Diagnosis</h2><ul>",
        *(f"<li>{text(finding)}" for finding in findings),
        f"</ul><pre>{text(table)}</pre><h2>Predictions and curves</h2>",
        *images,
        "<h2>Settings</h2><table>",
        *rows,
        "</table></html>",
    ]
    write_text(folder / "report.html", "\n".join(parts))
