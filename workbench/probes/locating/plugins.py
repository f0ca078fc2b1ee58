"""Takes the SPEC's plugin away, to see what the backend does by itself."""

from __future__ import annotations

import dataclasses

from workbench.execution.sessions.target import Target
from workbench.results.errors import InputError


def without_plugin(target: Target) -> Target | None:
    """None if it has no plugin, or if the plugin is what provides the backend. The caller closes it."""
    options = {name: value for name, value in target.spec.options.items() if name != "plugin"}
    spec = dataclasses.replace(target.spec, options=options)
    if spec.get("plugin") == target.spec.get("plugin"):
        return None
    try:
        spec.backend()
    except InputError:
        return None
    other = target.switched({}, {})
    other.spec = spec
    other.history = dataclasses.replace(target.history, plugin_first=False)
    return other
