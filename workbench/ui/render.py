"""The panel's templates. They share the reports' environment, and so its escaping, filters and macros."""

from __future__ import annotations

import functools

import jinja2

from workbench.report.render import html_environment
from workbench.results.words import MADE_INPUTS


def html(template: str, **context: object) -> str:
    return _environment().get_template(template).render(context, MADE_INPUTS=MADE_INPUTS)


@functools.cache
def _environment() -> jinja2.Environment:
    loaders = [jinja2.PackageLoader("workbench.ui"), jinja2.PackageLoader("workbench.report")]
    return html_environment().overlay(loader=jinja2.ChoiceLoader(loaders))
