"""What was found in a source and why, for its user to check."""

import os
from collections.abc import Mapping, Sequence

from worldnets._base.text import printable
from worldnets.data.arrays import Arrays, Unread
from worldnets.data.episodes import Timeline
from worldnets.data.layout import Layout
from worldnets.data.recording import Recording
from worldnets.data.writers import ALIGNMENTS
from worldnets.spaces import Discrete, Image
from worldnets.spaces.specs import Spec

_LISTED = 20


class Summary:
    """Made from the first recording's arrays, and told of each recording's timeline.

    Attributes:
        place: The source's name in messages.
        writer, alignment: Of the first recording.
        unused: Its keys that are not read.
        is_like_dreamer: Whether it has no known writer, but the keys and alignment of DreamerV2.
    """

    def __init__(self, recordings: Sequence[Recording], arrays: Arrays, layout: Layout) -> None:
        files = {os.path.abspath(each.file): each.file for each in recordings if each.file}
        self.place = os.path.commonpath(list(files)) if files else "The given episodes"
        if len(files) == 1:
            self.place = str(*files.values())
        self._layout, self._tasks = layout, recordings[0].tasks
        self._reasons = {
            k: f" ({x.reason})" if isinstance(x, Unread) else "" for k, x in arrays.items()
        }
        self._rules: dict[str, None] = {}  # an ordered set
        self.has_terminal = layout.goes_on is not None

    def note(self, writer: str, timeline: Timeline, is_stated: bool) -> None:
        alignment = timeline.alignment
        if not self._rules:
            self.writer, self.alignment = writer, alignment or "before"
            self._flags, self._final = timeline.flags.keys, timeline.next_keys
            used = {
                *self._layout.sources.values(),
                *self._flags.values(),
                *self._final,
                self._layout.goes_on,
            }
            self.unused = [key for key in self._reasons if key not in used]
            has_keys = bool(self._flags.keys() & {"discount", "is_first"})
            self.is_like_dreamer = writer == "unknown" and alignment == "before" and has_keys
        self.has_terminal |= timeline.flags.terminals is not None
        if alignment is None:
            self._rules["the lengths leave no choice"] = None
        else:
            source = "as stated" if is_stated else f"the rule for {writer}"
            self._rules[f"{alignment!r}, {source}: {ALIGNMENTS[alignment]}"] = None

    def text(
        self, specs: Mapping[str, Spec], lengths: Sequence[int], placeholders: int, stride: int
    ) -> str:
        sources = {name: key for name, key in self._layout.sources.items() if name in specs}
        table = [(name, _describe(specs[name], name, key)) for name, key in sources.items()]
        table += [("alignment", rule) for rule in self._rules]
        if placeholders:
            table.append(("obs_missing", f"{placeholders:,} last steps, kept with a placeholder"))
        if stride > 1:
            table.append(("stride", f"{stride}, with actions stacked and rewards summed"))
        lists = {
            "flags": list(self._flags.values()),
            "last obs": self._final,
            "tasks": [f"{number}: {text!r}" for number, text in self._tasks.items()],
            "left out": [key + self._reasons[key] for key in self.unused],
        }
        table += [(name, _listed(items)) for name, items in lists.items() if items]
        table = [(printable(name), printable(text)) for name, text in table]
        width = max(len(name) for name, _ in table)
        each = " to ".join(f"{length:,}" for length in sorted({min(lengths), max(lengths)}))
        head = f"{len(lengths):,} episodes of {each} time steps, {sum(lengths):,} in all"
        return "\n".join(
            [f"{printable(self.place)}: {head}", *(f"  {k:<{width}}  {text}" for k, text in table)]
        )


def _describe(spec: Spec, name: str, key: str) -> str:
    text = f"{spec.dtype} {spec.shape}"
    if isinstance(spec, Image):
        text += f", an image ({spec.layout})"
    elif isinstance(spec, Discrete):
        text += f", {max(spec.n)} choices"
    elif name.startswith("prev_action"):
        text += f", within {min(spec.low):g} to {max(spec.high):g}"
    return text if name in (key, f"obs/{key}") else f"{text}, from {key}"


def _listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _LISTED:,} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + more
