"""A .tflite, an IR or a .param that is damaged or comes from a stranger is refused before any engine sees it."""

import re

import numpy as np
import pytest

from tests.formats.planted import PLANTED, save_tflite
from workbench.formats.registry import read_file
from workbench.results.errors import InputError


@pytest.mark.parametrize(
    ("kind", "suffix", "change", "message"),
    [
        ("tflite", ".tflite", lambda data: data[:200], "damaged or cut short"),
        ("tflite", ".tflite", lambda data: b"", "is empty"),
        ("tflite", ".tflite", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tflite", ".tflite", lambda data: b"PK\x03\x04" + data, "zip archive"),
        ("openvino", ".xml", lambda data: data[:300], "XML is not valid"),
        ("openvino", ".xml", lambda data: data.replace(b"<net", b'<!DOCTYPE n [<!ENTITY a "b">]><net'), "DOCTYPE"),
        ("openvino", ".xml", lambda data: data.replace(b"opset1", b"extension"), "code from elsewhere"),
        ("openvino", ".xml", lambda data: data.replace(b'offset="0"', b'offset="-8"'), "do not fit its shape"),
        ("openvino", ".bin", lambda data: data[:-1], "holds 127 bytes, but m.xml needs 128"),
        ("ncnn", ".param", lambda data: data.replace(b"TanH", b"MyLayer"), "code from elsewhere"),
        ("ncnn", ".param", lambda data: data.replace(b"5 6", b"5 2"), "does not count its 6 blobs"),
        ("ncnn", ".param", lambda data: data.replace(b"2=64", b"2=64000000000"), "impossible size"),
        ("ncnn", ".bin", lambda data: data[:-4], "holds 128 bytes, but the layers of m.param read 132"),
    ],
)
def test_the_refusal_names_the_cause(tmp_path, kind, suffix, change, message):
    path = PLANTED[kind].write(tmp_path)
    path.with_suffix(suffix).write_bytes(change(path.with_suffix(suffix).read_bytes()))

    with pytest.raises(InputError, match=re.escape(message)):
        read_file(path)


@pytest.mark.parametrize("kind", ["openvino", "ncnn"])
def test_weights_are_not_read_through_a_link_that_leaves_the_folder(tmp_path, kind):
    (tmp_path / "sent").mkdir()
    path = PLANTED[kind].write(tmp_path / "sent")
    path.with_suffix(".bin").symlink_to(path.with_suffix(".bin").rename(tmp_path / "private"))

    with pytest.raises(InputError, match="leads out of its folder"):
        read_file(path)


def test_a_tflite_whose_weight_is_shorter_than_its_shape_is_refused(tmp_path):
    tensors = {"x": (4,), "w": (4,), "y": (4,)}
    path = save_tflite(tmp_path / "m.tflite", tensors, [("ADD", "x w", "y")], {"w": np.ones(2, np.float32)})

    with pytest.raises(InputError, match="needs 16 bytes, and has 8"):
        read_file(path)
