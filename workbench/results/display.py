"""The hook through which a result shows itself in a notebook. `api/display.py` fills it in."""

from collections.abc import Callable
from typing import ClassVar


class NotebookDisplay:
    """A base class for results. It keeps them from importing the reports that draw them."""

    _to_html: ClassVar[Callable[[object], str]]

    def _repr_html_(self) -> str:
        return NotebookDisplay._to_html(self)
