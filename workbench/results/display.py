"""Lets a result show itself in a notebook. The one import against the grain is here, and lazy."""


class ShowsItself:
    def _repr_html_(self) -> str:
        from workbench.report.notebook import static_html

        return static_html(self)
