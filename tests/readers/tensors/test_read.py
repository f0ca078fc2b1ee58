import contextlib
import io
import math
import os
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save

from workbench.readers.tensors.read import scan, scan_raw
from workbench.readers.tensors.stored import MAX_BYTES, MAX_TEXT_BYTES
from workbench.results.errors import InputError

VALUES = np.array([[1.5, -2, 0.25], [4, 0, -0.125]])
FUZZ = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def npy_header(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    return written(lambda file: np.lib.format.write_array_header_1_0(file, header))


WHOLE = {
    ".npy": written(lambda file: np.save(file, VALUES)),
    ".npz": written(lambda file: np.savez_compressed(file, VALUES)),
    ".safetensors": save({"y": torch.from_numpy(VALUES)}),
    ".pt": written(lambda file: torch.save({"y": torch.from_numpy(VALUES), "step": 3}, file)),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [item.read() for item in scan(tmp_path / name)]

    return read


@pytest.mark.parametrize("suffix", WHOLE)
def test_a_whole_file_is_read_and_a_cut_one_refused(read, suffix):
    assert [tensor.tolist() for tensor in read(f"a{suffix}", WHOLE[suffix])] == [VALUES.tolist()]
    with pytest.raises(InputError, match=f"cut{suffix}"):
        read(f"cut{suffix}", WHOLE[suffix][:-9])


def test_big_endian_column_major_arrays_keep_their_values(read):
    content = written(lambda file: np.save(file, np.asfortranarray(VALUES.astype(">f4"))))
    assert read("a.npy", content)[0].tolist() == VALUES.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "1.5\n-2\n.25\n4.\n0\n-1.25e-1\n",
        "\ufeffvalue\r\n1.5\r\n−2\r\n0.25\r\n\r\n4\r\n0\r\n-0.125",
        "1.5f, -2.0f, 0.25f, 4.0f,\n0.0f, -0.125f,",
        "1,5;-2;0,25\n4;0;-0,125",
        "1,5 -2 0,25\n4 0 -0,125",
        '"1,5"\n-2\n"0,25"\n4\n0\n"-0,125"',
        "# decoder\n1.5\t-2\t0.25\n4\t0\t-0.125",
        pd.DataFrame(VALUES).to_csv(),
        pd.Series(VALUES.ravel()).to_csv(),
        repr(torch.from_numpy(VALUES)),
        str(VALUES),
        "```text\n１．５ -2 0.25\n4 0 -0.125\n```",
        "value,index\n1.5,1\n-2,2\n0.25,3\n4,4\n0,5\n-0.125,6",
    ],
)
def test_text_is_read_as_people_write_it(read, text):
    assert read("a.txt", text)[0].flatten().tolist() == VALUES.ravel().tolist()


def test_non_finite_values_are_read_in_each_languages_spelling(read):
    values = read("a.txt", "NaN -nan(ind) 1.#QNAN Infinity -inf -1.#INF00 ∞")[0].tolist()
    assert str(values) == str([math.nan] * 3 + [math.inf, -math.inf, -math.inf, math.inf])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3\n4,5\n6,7,8", "line 2 has 2 values, but line 1 has 3"),
        ("1,,3\n4,5,6", "line 1: an empty cell"),
        ("1.0\noops\n", "line 2: 'oops' is not a number"),
        ("1,234;5\n6;7", "could mark decimals or thousands"),
        ("tensor([1.0, ..., 2.0])", "values are left out"),
        ("[1.0, 2.0", "unmatched brackets"),
        ("n/a,2,3\n4,5,6", "line 1: 'n/a' is not a number"),
        ("index,value\n0,1.5\n2,2.5", "line 3 is not row 1"),
        ("index\n0\n1", "holds no numbers"),
        ("", "holds no numbers"),
    ],
)
def test_doubtful_text_is_refused_with_its_line(read, text, message):
    with pytest.raises(InputError, match=message):
        read("a.csv", text)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("suffix", "write"),
    [
        (".pt", lambda file, item: torch.save(item, file)),
        (".npy", lambda file, item: np.save(file, np.array([item]))),
        (".npz", lambda file, item: np.savez(file, np.array([item]))),
    ],
)
def test_pickled_code_is_not_run(read, tmp_path, suffix, write):
    with pytest.raises(InputError, match=r"could run code|not plain numbers"):
        read(f"a{suffix}", written(lambda file: write(file, MakesFolder(tmp_path / "ran"))))
    assert not (tmp_path / "ran").exists()


def test_a_pt_file_may_not_ask_for_memory_that_it_does_not_hold(read):
    class Allocates:
        def __reduce__(self):
            return bytearray, (1000,)

    with pytest.raises(InputError, match="more than plain tensors"):
        read("a.pt", written(lambda file: torch.save([torch.ones(1), Allocates()], file)))
    plain = [torch.nn.Parameter(torch.ones(1)), torch.ones(1).bfloat16(), torch.ones(1).bool()]
    assert [tensor.item() for tensor in read("b.pt", written(lambda file: torch.save(plain, file)))] == [1, 1, 1]


def test_headers_that_promise_too_much_are_refused_unread(read):
    nested = [torch.zeros(1)]
    for _ in range(40):
        nested = [nested, nested]
    with pytest.raises(InputError, match="needs 4,000,000,000,000 bytes, but holds 4"):
        read("a.npy", npy_header((10**12,)) + bytes(4))
    with pytest.raises(InputError, match="unpacks to 4,000,000,000,000 bytes"):
        read("a.pt", written(lambda file: torch.save(torch.zeros(1).expand(10**6, 10**6), file)))
    with pytest.raises(InputError, match="over 10,000 items"):
        read("b.pt", written(lambda file: torch.save(nested, file)))


@pytest.mark.parametrize("suffix", [".npz", ".pt"])
def test_an_archive_that_unpacks_beyond_the_limit_is_refused(tmp_path, suffix):
    with zipfile.ZipFile(tmp_path / f"a{suffix}", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", npy_header((MAX_BYTES,)))
        archive.filelist[0].file_size = 4 * MAX_BYTES
    with pytest.raises(InputError, match="unpacks to 8,589,934,592 bytes"):
        scan(tmp_path / f"a{suffix}")


def test_text_beyond_the_limit_is_refused(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 67,108,864"):
        scan(tmp_path / "a.txt")


def test_a_numpy_file_named_bin_is_not_read_as_values(tmp_path):
    (tmp_path / "a.bin").write_bytes(WHOLE[".npy"])
    with pytest.raises(InputError, match="is a NumPy file"):
        scan_raw(tmp_path / "a.bin", None, torch.float32)


@FUZZ
@given(st.sampled_from(list(WHOLE)), st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 255)), max_size=3))
def test_a_damaged_file_gives_what_its_header_says_or_an_input_error(tmp_path_factory, suffix, damage):
    content, path = bytearray(WHOLE[suffix]), tmp_path_factory.getbasetemp() / f"damaged{suffix}"
    for place, byte in damage:
        content[place % len(content)] = byte
    path.write_bytes(content)
    with contextlib.suppress(InputError):
        for item in scan(path):
            tensor = item.read()
            assert (tensor.shape, tensor.dtype) == (item.shape, item.dtype)


@FUZZ
@given(st.lists(st.floats(), min_size=1, max_size=8), st.sampled_from(["\n", " ", ",", ", ", ";", "\t"]))
def test_any_values_survive_text(tmp_path_factory, values, separator):
    path = tmp_path_factory.getbasetemp() / "values.txt"
    path.write_text(separator.join(map(repr, values)))
    assert str(scan(path)[0].read().tolist()) == str(values)
