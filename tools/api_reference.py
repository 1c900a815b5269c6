"""Print docs/api.md, generated from the docstrings."""

import inspect
import re
import textwrap
from functools import cached_property
from itertools import batched

import enformer_mm as em
from enformer_mm.cli import COMMANDS
from enformer_mm.tasks.classification import Classification
from enformer_mm.tasks.segmentation import Segmentation

INTRODUCTION = """\
# Python API

Generated from the docstrings by `python tools/api_reference.py > docs/api.md`.

Each command is a function of `enformer_mm`, with its options as keywords; `enformer COMMAND --help`
explains any that are not listed here. A function returns a result that shows as text or, in a
notebook, as tables, and raises `enformer_mm.UserError` for bad input. It leaves seeds, warning
filters and thread settings as it found them. [examples/tour.ipynb](../examples/tour.ipynb) is a
short tour."""


def format_signature(name: str, function: object) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    call = textwrap.fill(f"{name}{inspect.Signature(parameters)}", 100, subsequent_indent="    ")
    return f"```text\n{call}\n```"


def format_docstring(documented: object) -> str:
    """Return the docstring of `documented` as Markdown, with each section as a list."""
    text, *sections = re.split(r"(?m)^(Args|Returns|Yields|Raises):\n", inspect.getdoc(documented))
    blocks = [text.strip()]
    for title, body in batched(sections, 2, strict=True):
        if title == "Args":
            items = re.sub(r"(?m)^    ([*\w]+):", r"- `\1`:", body).replace("        ", "  ")
            blocks.append(items.strip())
        else:
            blocks.append(textwrap.fill(f"**{title}:** {' '.join(body.split())}", 100))
    return "\n\n".join(blocks)


def format_members(owner: type, *names: str) -> list[str]:
    blocks = []
    for name in names:
        member = inspect.getattr_static(owner, name)
        if isinstance(member, property | cached_property):
            blocks.append(f"`.{name}`: {inspect.getdoc(member)}")
        else:
            blocks += [
                format_signature(f"{owner.__name__}.{name}", member),
                format_docstring(member),
            ]
    return blocks


def render_page() -> str:
    blocks = [INTRODUCTION]
    for name in COMMANDS:
        blocks += [
            f"## {name}",
            format_signature(name, getattr(em, name)),
            format_docstring(getattr(em, name)),
        ]
    blocks += [
        "## Predictor",
        format_signature("Predictor", em.Predictor),
        format_docstring(em.Predictor),
    ]
    blocks += format_members(em.Predictor, "__call__", "stream", "video")
    blocks += ["## Segmentation", format_docstring(Segmentation)]
    arrays = "mask", "probabilities", "labels", "class_probabilities", "image"
    blocks += format_members(Segmentation, *arrays, "overlay")
    blocks += ["## Classification", format_docstring(Classification)]
    return "\n\n".join(blocks)


if __name__ == "__main__":
    print(render_page())
