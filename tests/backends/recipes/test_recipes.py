"""A recipe is the backend's own code, printed with its options bound."""

import math
import re
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch import nn

from workbench.backends.recipes.any_backend import recipe_for
from workbench.backends.recipes.printer import print_recipe
from workbench.backends.spec import parse_spec
from workbench.results.errors import UnavailableError

GAIN = 3
CALLS = []


def shifted(y, by):
    return y + by


class Tidy:
    def __init__(self, negate=False, shift=0.5):
        self.negate, self.shift = negate, shift

    def load(self, model: nn.Module, inputs: tuple):
        """Never printed."""
        from statistics import mean  # only one branch needs it

        if self.negate:  # noqa: SIM108
            # Printed with its branch.
            scale = -mean([1, 3])
        else:
            scale = self._scale(inputs)
        return lambda x: [shifted(model(x)[0] * scale, self.shift)]

    def _scale(self, inputs):
        if not inputs:
            raise UnavailableError("no inputs")
        return math.sqrt(GAIN)


def test_options_become_literals_and_only_the_code_that_runs_is_printed():
    assert print_recipe(Tidy(negate=True).load) == (
        "from statistics import mean\n\nimport torch\n\n\n"
        "def shifted(y, by):\n"
        "    return y + by\n\n\n"
        "def load(model, inputs):\n"
        "    # Printed with its branch.\n"
        "    scale = -mean([1, 3])\n"
        "    return lambda x: [shifted(model(x)[0] * scale, 0.5)]\n"
    )
    assert print_recipe(Tidy().load).endswith(
        "def load(model, inputs):\n"
        "    if not inputs:\n"
        "        raise RuntimeError('no inputs')\n"
        "    scale = math.sqrt(3)\n"
        "    return lambda x: [shifted(model(x)[0] * scale, 0.5)]\n"
    )


class Shadowing:
    def load(self, model, inputs):
        scale = 2
        shift = self._shift()
        return lambda x: [x * scale + shift]

    def _shift(self):
        scale = 10
        return scale + 1


class Building:
    build_imports = ()

    def describe(self):
        return {}

    def build(self, model, inputs, folder):
        (folder / "gain").write_text("5")

    def open(self, folder):
        gain = int((folder / "gain").read_text())
        return lambda x: [x * gain]


class KeepsAList:
    def __init__(self):
        self.seen = []

    def load(self, model, inputs):
        self.seen.append(1)
        return lambda x: [x + len(self.seen)]


class KeepsAnObject:
    def __init__(self, word):
        self.letters = Counter(word)

    def load(self, model, inputs):
        return lambda x: [x + sum(self.letters.values())]


class SetsAnAttribute:
    def load(self, model, inputs):
        self.gain = 4
        return lambda x: [x * self.gain]


class UsesAGlobal:
    def load(self, model, inputs):
        CALLS[:] = [7]
        return lambda x: [x * CALLS[0]]


@pytest.mark.parametrize(
    ("kind", "options", "answer", "imports_it"),
    [
        (Shadowing, {}, 13, False),
        (Building, {}, 5, False),
        (KeepsAList, {}, 2, True),
        (KeepsAnObject, {"word": "abb"}, 4, True),
        (SetsAnAttribute, {}, 4, True),
        (UsesAGlobal, {}, 7, True),
    ],
)
def test_a_backend_that_offers_no_recipe_gets_one_that_computes_the_same(kind, options, answer, imports_it):
    recipe, scope = recipe_for(kind, options), {}
    exec(recipe, scope)

    assert scope["load"](None, ())(1) == [answer]
    assert (kind.__name__ in recipe) == imports_it


@pytest.mark.parametrize(
    "text",
    [
        "cuda,tf32=false",
        "inductor,mode=max-autotune",
        "onnxruntime,provider=cuda,arena=false",
        "vulkan",
        "executorch-xnnpack,blocklist=gelu",
        "executorch-vulkan,storage=buffer,layout=width,force_fp16=true,runner=/bin/true",
        "executorch,runner=~/runner,via=adb,serial=A",
        "executorch,runner=/bin/true,via=ssh,host=127.0.0.1",
    ],
)
def test_every_recipe_and_workaround_defines_all_that_it_uses(text):
    kind, options = parse_spec(text).backend()
    backend = kind(**options)
    for recipe in (backend.recipe(), *(code for _, code in backend.workarounds(["aten.layer_norm.default"]))):
        command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F821,F823", "-"]
        checked = subprocess.run(command, input=recipe, capture_output=True, text=True)
        assert checked.returncode == 0, checked.stdout
        assert not re.search(r"(import|from) workbench", recipe)


def test_a_recipe_never_takes_the_cpu_for_a_provider_that_is_missing():
    kind, options = parse_spec("onnxruntime,provider=cuda").backend()
    exec(kind(**options).recipe(), scope := {})

    with pytest.raises(KeyError, match="cudaexecutionprovider"):
        scope["load"](nn.Tanh(), (torch.ones(2),))
