import pytest

from workbench.readers.tensors.parsing import read_text
from workbench.results.errors import InputError

TEXT = "Größe – 20 °C\n1.5\n"


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(encoding) for encoding in ("utf-8", "cp1252")),
        *(f"\ufeff{TEXT}".encode(name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")),
    ],
)
def test_text_reads_the_same_in_each_encoding_that_windows_and_spreadsheets_save(tmp_path, data):
    (path := tmp_path / "run.txt").write_bytes(data)
    assert read_text(path) == TEXT


def test_an_empty_file_is_empty_text(tmp_path):
    (path := tmp_path / "run.txt").touch()
    assert read_text(path) == ""


@pytest.mark.parametrize("data", [bytes(range(256)), TEXT.encode("utf-16")[:-1]])
def test_raw_values_and_half_a_character_are_not_text(tmp_path, data):
    (path := tmp_path / "run.txt").write_bytes(data)
    with pytest.raises(InputError, match="is not text"):
        read_text(path)
