"""Images stored inside a LabelMe JSON file, as base64 in `imageData`."""

import io
from base64 import b64decode
from pathlib import Path

from enformer_mm.files.text import read_json, wrap_parse_errors


def get_image_source(path: Path) -> Path | io.BytesIO:
    """Return a stream of the embedded image if `path` is a `.json` file, or else `path`."""
    if path.suffix.lower() != ".json":
        return path
    contents = read_json(path)
    with wrap_parse_errors(path, "as LabelMe's JSON with imageData"):
        return io.BytesIO(b64decode(contents["imageData"]))
