"""Turns docstrings into Markdown for the reference.

Griffe's own parser takes one name for each entry under `Args:`, and ours often have several.
"""

import re
import textwrap

import griffe


def _section(match):
    body = re.sub(r"\n +", " ", textwrap.dedent(match[2]))
    if match[1] != "Returns":
        body = re.sub(r"^([^:\n]+):", r"- `\1`:", body, flags=re.M)
    return f"**{match[1]}**\n\n{body}"


class ToMarkdown(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            section = r"^(Args|Attributes|Returns):\n((?: +.*\n)+)"
            text = re.sub(section, _section, obj.docstring.value + "\n", flags=re.M)
            obj.docstring.value = re.sub(
                r"^>>> (?:.+\n)+", r"```pycon\n\g<0>```\n", text, flags=re.M
            )
