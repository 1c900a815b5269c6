"""The base class of job results, which render as text in a terminal and HTML in a notebook."""

from collections.abc import Sequence
from html import escape

from enformer_mm.report.tables import Table

type Block = Table | str


class Displayable:
    """A result whose `repr` and notebook HTML are rendered from `get_blocks`."""

    def get_blocks(self) -> Sequence[Block]:
        """Return the tables and paragraphs to display."""
        raise NotImplementedError

    def __repr__(self) -> str:
        texts = (
            block if isinstance(block, str) else block.to_text() for block in self.get_blocks()
        )
        return "\n\n".join(texts)

    def _repr_html_(self) -> str:
        return "\n".join(
            f'<p style="white-space: pre-wrap">{escape(block)}</p>'
            if isinstance(block, str)
            else block.to_html()
            for block in self.get_blocks()
        )
