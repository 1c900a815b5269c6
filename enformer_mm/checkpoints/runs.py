"""The run folder. Nothing in it depends on where it is."""

from dataclasses import dataclass
from pathlib import Path

from enformer_mm.errors import UserError
from enformer_mm.files.atomic import write_text

FORMAT = 2
FINAL_STAGE = "fused"
STOCK_DATA = "stock datasets"
"""The `origin` of a config whose data options were worked out for particular folders."""
_HEADER = "# Written by enformer: every setting of this run.\n"


def require_known_format(number: int, path: Path) -> None:
    if number > FORMAT:
        raise UserError(f"{path}: written by a newer enformer_mm. Upgrade to read it.")


def is_generated(config: Path) -> bool:
    """Whether a config is a run's record, as opposed to something that a person wrote."""
    return config.is_file() and config.read_bytes().startswith(_HEADER.strip().encode())


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.py"

    @property
    def best(self) -> Path:
        return self.path / "best.pth"

    @property
    def last(self) -> Path:
        return self.path / "last.pth"

    @property
    def splits(self) -> Path:
        return self.path / "splits.json"

    @property
    def curves(self) -> Path:
        return self.path / "curves.png"

    @property
    def has_checkpoints(self) -> bool:
        return any(self.path.glob("*.pth")) or any(self.path.glob("*/last.pth"))

    def require_unused(self) -> None:
        if self.has_checkpoints:
            raise UserError(
                f"{self.path} already holds a run. Continue it with --resume, or name "
                "another folder."
            )

    def require_no_other_files(self) -> None:
        """A new run's files must not replace a user's of the same names."""
        if self.has_checkpoints or is_generated(self.config):
            return
        for path in (self.config, self.splits, self.curves):
            if path.exists():
                raise UserError(f"{path} would be replaced by the run's own. Name another folder.")

    def save_config(self, text: str) -> None:
        write_text(self.config, _HEADER + text)
