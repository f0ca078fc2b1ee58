import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from workbench.cases.case import samples_of
from workbench.cases.load import load_case
from workbench.results.errors import InputError


class Masked(torch.nn.Module):
    def forward(self, x, mask, gain=1.0):
        return x * mask * gain


def picture_case(shape=(1, 3, 2, 4), dtype=torch.float32):
    return torch.nn.Identity(), (torch.zeros(shape, dtype=dtype),)


def masked_case():
    return Masked(), (torch.zeros(2), torch.zeros(2, dtype=torch.int64), 3.0)


def first_inputs(paths, **settings):
    return [args[0] for args, _ in samples_of(load_case(picture_case, settings, paths).inputs)]


def palette_image():
    image = Image.new("P", (4, 2), 1)
    image.putpalette([0, 0, 0, 255, 51, 0])
    return image


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("rgb.bmp", Image.new("RGB", (40, 30), (255, 51, 0)), (1, 0.2, 0)),
        ("grey.png", Image.new("L", (4, 2), 51), (0.2, 0.2, 0.2)),
        ("bits.png", Image.new("1", (4, 2), 1), (1, 1, 1)),
        ("alpha.png", Image.new("RGBA", (4, 2), (255, 0, 0, 204)), (1, 0.2, 0.2)),
        ("grey-alpha.PNG", Image.new("LA", (4, 2), (0, 0)), (1, 1, 1)),
        ("palette.gif", palette_image(), (1, 0.2, 0)),
        ("cmyk.tiff", Image.new("CMYK", (4, 2), (0, 204, 255, 0)), (1, 0.2, 0)),
        ("deep.png", Image.fromarray(np.full((2, 4), 1000, np.uint16)), (1000 / 65535,) * 3),
        ("float.tif", Image.new("F", (4, 2), 0.3), (0.3, 0.3, 0.3)),
    ],
)
def test_every_mode_of_image_gives_its_colour(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    (tensor,) = first_inputs([tmp_path / name])

    torch.testing.assert_close(tensor, torch.tensor(colour).float().view(1, 3, 1, 1).expand(1, 3, 2, 4))
    assert tensor.is_contiguous()


def test_a_rotated_photo_is_set_upright_and_each_image_is_a_sample(tmp_path):
    upright = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(2, 4, 3))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.save(tmp_path / "a.png")
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "b.png", exif=exif)

    tensors = first_inputs([tmp_path / "a.png", tmp_path / "b.png"], shape=(1, 2, 4, 3), dtype="uint8")

    assert [tensor.flatten().tolist() for tensor in tensors] == [list(range(24))] * 2


def test_tensor_files_fill_the_arguments_by_name_or_in_turn_and_other_arguments_stay(tmp_path, run):
    save_file({"x": torch.tensor([1.0, 2.0]), "mask": torch.tensor([0, 1])}, tmp_path / "both.safetensors")
    np.save(tmp_path / "x.npy", np.array([4.0, 5.0]))
    np.array([1, 0], np.int64).tofile(tmp_path / "mask.bin")

    case = load_case(masked_case, {}, [tmp_path / name for name in ("both.safetensors", "x.npy", "mask.bin")])

    assert [run(case, sample).tolist() for sample in (0, 1)] == [[0, 6], [12, 0]]
    assert case.notes == ("x.npy holds float64, but the input x is float32, so it was converted.",)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["x.npy"], r"takes 2 tensors \(x, mask\), but the input files hold 1"),
        (["x.npy", "x.npy"], "holds float64, but the input mask is int64"),
        (["odd.safetensors"], r"order of the tensors .* is unknown\. Name them x, mask"),
        (["a.png"], "which is no picture"),
        (["gone.npy"], "is not a file"),
    ],
)
def test_files_that_do_not_fit_the_model_are_refused(tmp_path, names, message):
    np.save(tmp_path / "x.npy", np.array([0.5, 5.0]))
    save_file({"b": torch.ones(2), "a": torch.ones(2)}, tmp_path / "odd.safetensors")
    Image.new("L", (1, 1)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match=message):
        load_case(masked_case, {}, [tmp_path / name for name in names])


def test_a_damaged_image_is_an_input_error(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"\xff\xd8\xff\xe0 and no more")
    with pytest.raises(InputError, match="as an image"):
        first_inputs([tmp_path / "a.jpg"])
