"""The result of `train` and `convert`."""

from dataclasses import dataclass
from pathlib import Path

from enformer_mm.report.display import Block, Displayable


@dataclass(frozen=True, repr=False)
class Run(Displayable):
    """A trained run. It is accepted as MODEL, and as the path of its directory."""

    path: Path
    description: str
    """How the run was produced, such as "Trained"."""
    history: list[dict[str, float]]
    """Each epoch's loss and validation scores."""

    def __fspath__(self) -> str:
        return str(self.path)

    def get_blocks(self) -> list[Block]:
        """Return the description and the command that scores the run."""
        return [f"{self.description}. To score it: enformer test {self.path} --data DATA"]
