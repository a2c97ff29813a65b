"""Curves over time: the values of a key that is no image, and errors against the horizon."""

import itertools
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from worldnets._base.text import printable
from worldnets.evaluation.picture import BLUE, FAINT, INK, ORANGE, Picture, Scene

_MOST_ELEMENTS = 6
_GREY, _PURPLE, _GREEN = "#c4c9d0", "#8250df", "#1a7f37"
_SEEN_STYLES = (_GREY, "-", 4.5), (BLUE, ":", 1.8), (_GREEN, "--", 1.2)  # colour, dashes, width
_ERROR_STYLES = {
    "prediction": (ORANGE, "-", 2.5),
    "reconstruction": (BLUE, ":", 1.8),
    "shuffled_actions": (_PURPLE, "-", 1.5),
    "last_value": (FAINT, "--", 1.5),
    "mean_value": (_GREY, "-", 2.5),
}


class _Page:
    """A titled grid of axes, under one legend."""

    def __init__(self, rows: int, columns: int, row_inches: float, title: str, caption: str):
        self.figure = Figure(figsize=(11, 2 + row_inches * rows), dpi=100)
        self.canvas, self.inch = FigureCanvasAgg(self.figure), 1 / self.figure.get_figheight()
        self.axes = self.figure.subplots(rows, columns, squeeze=False)
        self.figure.subplots_adjust(0.08, 0.6 * self.inch, 0.98, 1 - 1.5 * self.inch, 0.33, 0.4)
        title, caption = printable(title), textwrap.fill(printable(caption), 135)
        for drop, words, size, colour in (0.2, title, 17, INK), (0.53, caption, 10.5, FAINT):
            y = 1 - drop * self.inch
            self.figure.text(0.022, y, words, size=size, color=colour, va="top", parse_math=False)
        for axes in self.axes.flat:
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.spines[["top", "right"]].set_visible(False)

    def draw(self, labels: Iterable[str]) -> np.ndarray:
        """The pixels, with a legend for the lines of the first axes."""
        place, lines = (0.075, 1 - 1.27 * self.inch), self.axes[0, 0].lines
        legend = self.figure.legend(lines, list(labels), loc=place, ncols=5, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
        self.canvas.draw()
        return self.pixels()

    def pixels(self) -> np.ndarray:
        return np.array(self.canvas.buffer_rgba())[..., :3]


def _plot(axes: Axes, steps: np.ndarray, values: Tensor, style: tuple[str, str, float]) -> None:
    marker = "o" if len(steps) == 1 else ""
    axes.plot(steps, values, color=style[0], ls=style[1], lw=style[2], marker=marker)


def _curves(scene: Scene) -> tuple[_Page, int]:
    """A row per element and a column per window, not drawn yet; and the number of steps."""
    series = [x.reshape(*x.shape[:2], -1) for x in (*scene.seen.values(), *scene.dreamt.values())]
    windows, length, width = series[0].shape
    rows, steps = min(width, _MOST_ELEMENTS), np.arange(1, length + 1)
    travel = series[0].float().diff(dim=1).abs().sum((0, 1))
    elements = sorted(travel.argsort(descending=True, stable=True)[:rows].tolist())
    shown = f" The {rows} of {width} elements that move most." if rows < width else ""
    caption = (
        scene.caption + " Shaded: the model gets only the actions." * bool(scene.dreamt) + shown
    )
    page = _Page(rows, windows, 1.5, scene.title, caption)
    for (row, window), axes in np.ndenumerate(page.axes):
        element = elements[row]
        dream_styles = ((colour, "-", 1.8) for colour in itertools.cycle((ORANGE, _PURPLE, _GREEN)))
        for i, values in enumerate(series):
            dreamt = i >= len(scene.seen)
            first = scene.context - 1 if dreamt else 0
            style = next(dream_styles) if dreamt else _SEEN_STYLES[i]
            _plot(axes, steps[first:], values[window, first:, element], style)
        axes.axvspan(scene.context + 0.5, length + 0.5, color="#fff3e8", zorder=0)
        axes.set_xlim(0.5, length + 0.5)
        axes.set(xlabel="step" * (row == rows - 1), ylabel=f"element {element}" * (not window))
    return page, length


def still(scene: Scene) -> Picture:
    """The whole curves."""
    return Picture(_curves(scene)[0].draw([*scene.seen, *scene.dreamt]))


def animation(scene: Scene) -> Picture:
    """The curves, growing a step at a time."""
    page, length = _curves(scene)
    lines = [(line, line.get_xydata()) for axes in page.axes.flat for line in axes.lines]
    for line, _ in lines:
        line.set_animated(True)  # so that the axes are drawn once, not once per step
    page.draw([*scene.seen, *scene.dreamt])
    background = page.canvas.copy_from_bbox(page.figure.bbox)

    def frames() -> Iterator[np.ndarray]:
        for step in range(1, length + 1):
            page.canvas.restore_region(background)
            for line, points in lines:
                line.set_data(*points[points[:, 0] <= step].T)
                page.figure.draw_artist(line)
            yield page.pixels()

    return Picture(np.stack(list(frames())))


def errors(by_key: Mapping[str, Mapping[str, Tensor]], title: str, caption: str) -> Picture:
    """A panel per key, with a line for each kind of error."""
    columns = min(len(by_key), 3)
    page = _Page(-(-len(by_key) // columns), columns, 2.6, title, caption)
    for axes, (name, kinds) in zip(page.axes.flat, by_key.items(), strict=False):
        for kind, style in _ERROR_STYLES.items():
            _plot(axes, np.arange(1, len(kinds[kind]) + 1), kinds[kind], style)
        axes.set_title(printable(name), loc="left", size=11, parse_math=False)
        axes.set(xlabel="steps ahead", ylim=(0, None))
    for axes in page.axes.flat[len(by_key) :]:
        axes.set_visible(False)
    return Picture(page.draw(kind.replace("_", " ") for kind in _ERROR_STYLES))


def history(
    series: Mapping[str, Sequence[tuple[int, float]]], title: str, caption: str, unit: str
) -> Picture:
    """A panel for each metric, with its values against the steps of training."""
    columns = min(max(len(series), 1), 3)
    page = _Page(max(-(-len(series) // columns), 1), columns, 2.6, title, caption)
    for axes, (name, points) in zip(page.axes.flat, series.items(), strict=False):
        steps, values = np.reshape(points, (-1, 2)).T
        axes.plot(steps, values, ".-", color=ORANGE, lw=0.8, ms=4)
        is_wide = len(values) and 0 < 30 * values.min() < values.max() and "loss" in name
        axes.set(xlabel=unit, yscale="log" if is_wide else "linear")
        axes.set_title(printable(name), loc="left", size=11, parse_math=False)
    for axes in page.axes.flat[len(series) :]:
        axes.set_visible(False)
    page.canvas.draw()
    return Picture(page.pixels())
