from pathlib import Path

import torch

from workbench.execution.user_files.conversions import as_wired, input_wiring, with_outputs
from workbench.execution.user_files.ports import Given
from workbench.formats.protocol import ModelFile, Port
from workbench.formats.tflite.format import TFLITE
from workbench.worker.wiring import Wired, Wiring


def file_of(port, output=None):
    return ModelFile(TFLITE, Path("m.tflite"), (port,), (output or port,))


def test_a_file_with_its_channels_last_gets_and_gives_them_so():
    file, x = file_of(Port("x", "float32", (1, 4, 5, 3))), torch.randn(1, 3, 4, 5)
    wiring = with_outputs(input_wiring(file, (0,), (x,), {}), file, {0: 0}, [Given("y", "float32", (1, 3, 4, 5))])

    (y,) = Wired(lambda image: [image * torch.tensor([1, 2, 3])], wiring)(x)

    assert torch.equal(y, x * torch.tensor([1, 2, 3]).view(3, 1, 1))
    assert as_wired(file, wiring).inputs[0].shape == (1, 3, 4, 5)


def test_an_input_that_fits_as_it_is_stays_so():
    assert input_wiring(file_of(Port("x", "float32", (1, 3, 3, 3))), (0,), (torch.ones(1, 3, 3, 3),), {}) == Wiring(
        (0,)
    )


def test_integers_are_narrowed_only_where_that_is_documented_and_loses_nothing():
    def narrowed(value, documented):
        return input_wiring(
            file_of(Port("ids", "int32", (1,))), (0,), (torch.tensor([value]),), documented
        ).int32_inputs

    assert narrowed(7, {"int64": "int32"}) == (0,)
    assert narrowed(2**31, {"int64": "int32"}) == narrowed(7, {}) == ()


def test_an_output_gets_back_its_dimensions_of_size_1_and_no_others():
    file = file_of(Port("x", "float32", (1, 6)), Port("y", "float32", None, is_guess=True))
    wiring = with_outputs(Wiring(), file, {0: 0}, [Given("y", "float32", (1, 6, 1, 1))])

    assert wiring.from_file([torch.ones(1, 6)])[0].shape == (1, 6, 1, 1)
    assert wiring.from_file([torch.ones(2, 3)])[0].shape == (2, 3)
