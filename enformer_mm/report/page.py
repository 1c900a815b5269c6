"""Rendering of self-contained HTML pages, with their styles, scripts and images embedded."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from enformer_mm.files.atomic import replace_atomically
from enformer_mm.report.tables import format_interval, format_score

GALLERY_SIZE = 8


@dataclass(frozen=True)
class GalleryItem:
    """One captioned thumbnail in a report's gallery."""

    image_uri: str
    name: str
    caption: str


def write_page(directory: Path, template: str, name: str = "report.html", **values: Any) -> None:
    """Render `template` with `values` to the file `name` in `directory`.

    The output is streamed, so generators among `values` are never held in memory in full.
    """
    page = (
        _create_environment()
        .get_template(template)
        .stream(format_score=format_score, format_interval=format_interval, **values)
    )
    with replace_atomically(directory / name) as temporary_path:
        page.dump(str(temporary_path), "utf-8", "backslashreplace")


@cache
def _create_environment() -> jinja2.Environment:
    """Create the Jinja environment. It is cached, so each template is compiled once."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment
