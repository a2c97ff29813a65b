"""The README and the pages under docs/: their examples run, and their links lead somewhere."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import worldnets as wn
from tests.replay.demos import write_demos
from worldnets.run import cli

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_ELSEWHERE = "saving.md", "extending.md", "tutorial.md", "robot.md"


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page) and page.name not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("episodes").mkdir()
    for i in range(3):
        np.savez(f"episodes/{i}.npz", obs=np.zeros((5, 2)), prev_action=np.zeros((5, 1)))
    write_demos("demos.hdf5")
    names = {}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)
    assert names["wn"] is wn


@pytest.mark.slow
def test_the_tutorial_ends_with_half_its_goals_reached(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(blocks(ROOT / "docs" / "tutorial.md")), names := {})
    assert names["reached"] >= 3
    assert names["report"].ratio("dynamics") < 0.6


@pytest.mark.slow
def test_the_robot_tutorial_ends_with_the_hand_at_its_goals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs" / "robot.md"
    for program, *arguments in map(str.split, "".join(blocks(page, "sh")).splitlines()):
        if program == "python":
            runpy.run_path(ROOT / arguments[0], run_name="__main__")
        else:
            assert not cli.run(arguments)
    before, after = (
        json.loads(Path(f"outputs/{run}/report.json").read_text())["obs/observation.hand"]
        for run in ("before", "loaded")
    )
    assert np.mean(after["prediction"]) < np.mean(before["prediction"]) / 10
    exec("".join(blocks(page)), names := {})
    assert np.median(names["misses"]) < 0.2  # a tenth of the arm


def test_the_readme_opens_with_a_network_from_the_factories(capsys):
    exec(blocks(README)[0], names := {})
    assert names["codes"].shape == (2, 5, 64) and "NatureCNN" in capsys.readouterr().out


def test_the_readmes_world_model_is_short_and_trains():
    example, names = blocks(README)[1], {}
    assert len([line for line in example.splitlines() if line]) <= 10
    exec(example, names)
    assert all(parameter.grad.isfinite().all() for parameter in names["model"].parameters())


def test_every_page_model_and_layer_is_listed():
    readme, site = README.read_text("utf-8"), (ROOT / "mkdocs.yml").read_text("utf-8")
    for page in ROOT.glob("docs/*.md"):
        assert page.name in site and (f"(docs/{page.name})" in readme or page.stem == "index")
    for name in wn.list_models():
        assert f"`{name}`" in readme
    zoo = (ROOT / "docs" / "layers.md").read_text("utf-8")
    for name in wn.__all__:
        if (
            getattr(getattr(wn, name), "__module__", "").startswith("worldnets.layers")
            and name != "summary"
        ):
            assert f"`{name}(" in zoo


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
