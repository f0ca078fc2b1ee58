"""A file that is not a sound `.pte` gives a quick `InputError`, and nothing else."""

import json
import os
import struct
from datetime import timedelta

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from workbench.formats.pte.audit import audit, read_signature, schema
from workbench.results.errors import InputError, UnavailableError


@pytest.mark.parametrize("read", [audit, read_signature])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"hi", "not an ExecuTorch program"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\0\0\0\0FT01" + bytes(40), "weights only"),
        (b"\0\0\0\0ET11" + bytes(40), "other than ET12"),
        (b"\0\0\0\0ET12" + bytes(40), "holds no method"),
        (b"\xff\xff\xff\xffET12", "damaged or cut short"),
    ],
)
def test_a_foreign_file_is_named_for_what_it_is(tmp_path, read, content, message):
    path = tmp_path / "model.pte"
    path.write_bytes(content)

    with pytest.raises(InputError, match=f"model.pte .*{message}"):
        read(path)


def test_a_path_that_is_no_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")

    for name, message in [("missing", "No such file"), (".", "not a regular file"), ("pipe", "not a regular file")]:
        with pytest.raises(InputError, match=message):
            audit(tmp_path / name)


@pytest.mark.parametrize("name", ["forced", "xnnpack"])
def test_a_cut_anywhere_is_noticed_even_in_the_weights(ptes, tmp_path, name):
    data, path = ptes[name].read_bytes(), tmp_path / "cut.pte"

    for size in [*range(8, len(data), 13), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(InputError, match="cut short"):
            audit(path)


def test_a_small_file_that_describes_a_huge_tree_hits_the_limit(tmp_path):
    # 5,000 methods that are all one table, whose 5,000 inputs are all its one empty value: 25 million items in 40 kB.
    n = 5000
    plan, value = 52 + 4 * n, 76 + 8 * n
    path = tmp_path / "bomb.pte"
    path.write_bytes(
        struct.pack("<I4s", 16, b"ET12")
        + struct.pack("<4HiI", 8, 8, 0, 4, 8, 20)  # The program's vtable, then the program.
        + struct.pack("<6H2H", 12, 12, 0, 0, 4, 8, 4, 4)  # The vtables of the method and of the value.
        + struct.pack(f"<I{n}I8x", n, *(plan - 44 - 4 * i for i in range(n)))
        + struct.pack("<iII", plan - 24, 8, 12)
        + struct.pack("<II", 1, value - (plan + 16))
        + struct.pack(f"<I{4 * n}x", n)
        + struct.pack("<i", value - 36)
    )

    with pytest.raises(InputError, match=r"more than [\d,]+ items"):
        audit(path)


WORDS = st.sampled_from([0, 1, 4, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF]).map(lambda word: struct.pack("<I", word))
EDITS = st.lists(st.tuples(st.integers(0, 2**16), st.binary(min_size=1, max_size=4) | WORDS), min_size=1, max_size=6)


@seed(0)
@settings(max_examples=400, deadline=timedelta(seconds=3), database=None)
@given(name=st.sampled_from(["linears", "split", "xnnpack", "portable"]), edits=EDITS)
def test_a_fuzzed_file_gives_an_input_error_or_a_whole_audit(ptes, name, edits):
    data, path = bytearray(ptes[name].read_bytes()), ptes[name].with_name("fuzzed.pte")
    for position, patch in edits:
        at = position % (len(data) - len(patch))
        data[at : at + len(patch)] = patch
    path.write_bytes(data)

    try:
        result = audit(path)
    except InputError as error:
        assert str(error).startswith("fuzzed.pte is ")
    else:
        assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["bytes"] == len(data)
        assert result.to_text().startswith("fuzzed.pte")
        assert "fuzzed.pte" in result._repr_html_()


def test_without_executorch_the_error_names_the_extra(ptes, monkeypatch):
    monkeypatch.setattr(schema.importlib.util, "find_spec", lambda name: None)
    schema.load_schema.cache_clear()

    with pytest.raises(UnavailableError, match=r"numerics-workbench\[executorch\]"):
        audit(ptes["portable"])
