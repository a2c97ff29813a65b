"""Frames in a grid: a film strip, or the pages of an animation."""

from collections.abc import Sequence

import numpy as np
import PIL.Image
import torch
from einops import rearrange
from PIL import ImageDraw, ImageFont
from torch import Tensor

from worldnets.evaluation.picture import BLUE, FAINT, INK, ORANGE, Picture, Scene
from worldnets.spaces import Image

_MARGIN, _HEADER, _GAP = 24, 88, 4  # in pixels
_STRIP_WINDOWS, _STRIP_DREAMS = 2, 8  # how many windows a strip shows, and steps of each dream


def to_rgb(spec: Image, x: Tensor) -> np.ndarray:
    """`(rows, B, T, *spec.shape)` to uint8 `(rows, B, T, H, W, 3)`, on the first row's scale."""
    layout = spec.layout
    if layout[0] == "T":  # the newest frame of a stack
        x, layout = x[:, :, :, -1], layout[1:]
    axes = " ".join(layout.lower())
    x = rearrange(x, f"... {axes} -> ... h w {'c' if 'C' in layout else '1'}")
    x = x if x.shape[-1] == 3 else x.mean(-1, keepdim=True).expand(*x.shape[:-1], 3)
    low, high = (0, spec.high) if spec.dtype == "uint8" else map(float, x[0].aminmax())
    scaled = 255 * (x - low) / max(high - low, 1e-9)
    return scaled.nan_to_num().round().clamp(0, 255).byte().numpy()


def _tile_size(spec: Image) -> tuple[int, int]:
    """Width and height, of about 128 pixels; small frames are enlarged by a whole factor."""
    (height, width), longest = spec.size, max(spec.size)
    factor = 128 // longest if longest <= 128 else min(1, 256 / longest)
    return max(1, round(width * factor)), max(1, round(height * factor))


def _text_width(words: str, size: int) -> int:
    return round(ImageFont.load_default(size).getlength(words))


class _Sheet:
    """A titled page with room for `grids` grids of frames, each with a row per label."""

    def __init__(self, scene: Scene, spec: Image, columns: int, top: int, grids: int) -> None:
        self.scene, self.tile, self.top = scene, _tile_size(spec), top
        self.labels = [*scene.seen, *scene.dreamt]
        self.indent = _MARGIN + 16 + max(_text_width(label, 16) for label in self.labels)
        self.grid_height = len(self.labels) * (self.tile[1] + _GAP) + 16
        text = max(_text_width(scene.title, 24), _text_width(scene.caption, 15))
        width = max(self.left(columns), self.indent + 300, _MARGIN + text) + _MARGIN
        self.image = PIL.Image.new("RGB", (width, top + grids * self.grid_height + 4), "white")
        self.pen = ImageDraw.Draw(self.image)
        self.text(_MARGIN, 32, scene.title, 24)
        self.text(_MARGIN, 60, scene.caption, 15, FAINT)

    def text(self, x: int, y: int, words: str, size: int, colour: str = INK) -> None:
        self.pen.text((x, y), words, colour, ImageFont.load_default(size), "lm")

    def left(self, column: int) -> int:
        return self.indent + column * (self.tile[0] + _GAP)

    def band(self, first: int, stop: int, words: str, colour: str) -> None:
        """A coloured rule over the columns from `first` to before `stop`."""
        left, right = self.left(first), self.left(stop) - _GAP - 1
        self.text(left, _HEADER + 8, words, 15, colour)
        self.pen.rectangle((left, _HEADER + 21, right, _HEADER + 23), colour)

    def grid(self, index: int, frames: np.ndarray, steps: Sequence[int]) -> None:
        """`frames` is `(rows, columns, H, W, 3)`. Those that are dreamt get a border."""
        width, height = self.tile
        for row, label in enumerate(self.labels):
            y = self.top + index * self.grid_height + row * (height + _GAP)
            dreamt = row >= len(self.scene.seen)
            self.text(_MARGIN, y + height // 2, label, 16, ORANGE if dreamt else INK)
            for column, (frame, step) in enumerate(zip(frames[row], steps, strict=True)):
                x = self.left(column)
                tile = PIL.Image.fromarray(frame).resize(self.tile, PIL.Image.Resampling.NEAREST)
                self.image.paste(tile, (x, y))
                if dreamt and step >= self.scene.context:
                    self.pen.rectangle((x, y, x + width - 1, y + height - 1), None, ORANGE, 2)


def _frames(scene: Scene, spec: Image) -> np.ndarray:
    return to_rgb(spec, torch.stack([*scene.seen.values(), *scene.dreamt.values()]))


def still(scene: Scene, spec: Image) -> Picture:
    """Each window as rows of frames, with time running to the right."""
    rgb = _frames(scene, spec)[:, :_STRIP_WINDOWS]
    windows, length = rgb.shape[1:3]
    ahead = np.linspace(scene.context, length - 1, _STRIP_DREAMS).round().astype(int)
    steps = [scene.context - 1, *np.unique(ahead).tolist()]
    sheet = _Sheet(scene, spec, len(steps), _HEADER + 54, windows)
    sheet.band(0, 1, "Last seen", BLUE)
    sheet.band(1, len(steps), "From here on, the model gets only the actions", ORANGE)
    for column, step in enumerate(steps[1:], 1):
        sheet.text(sheet.left(column), sheet.top - 14, f"+{step + 1 - scene.context}", 14, FAINT)
    for window in range(windows):
        sheet.grid(window, rgb[:, window, steps], steps)
    return Picture(np.array(sheet.image))


def animation(scene: Scene, spec: Image) -> Picture:
    """All windows side by side, one step at a time."""
    rgb, pages = _frames(scene, spec), []
    windows, length = rgb.shape[1:3]
    for step in range(length):
        sheet = _Sheet(scene, spec, windows, _HEADER + 32, 1)
        if step < scene.context:
            sheet.band(0, windows, f"Step {step + 1}: the model sees the frames", BLUE)
        else:
            sheet.band(0, windows, f"Step {step + 1}: the model gets only the actions", ORANGE)
        sheet.grid(0, rgb[:, :, step], [step] * windows)
        pages.append(np.array(sheet.image))
    return Picture(np.stack(pages))
