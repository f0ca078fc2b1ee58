"""Gives results their notebook display.

The package imports this module when it is itself imported, so even a result that was unpickled in a fresh process shows
itself. Workers therefore import it too, and it must load nothing heavy until a result is shown.
"""

from workbench.results.display import NotebookDisplay


def _to_html(result: object) -> str:
    from workbench.report.notebook import static_html

    return static_html(result)


NotebookDisplay._to_html = _to_html
