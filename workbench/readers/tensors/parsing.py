"""Splits a text file into lines, table cells and numbers, in the many forms in which these are written."""

from __future__ import annotations

import codecs
import contextlib
import csv
import re
import unicodedata
from pathlib import Path

from workbench.readers.tensors.stored import MAX_TEXT_BYTES, checked_size, reading
from workbench.results.errors import InputError

Lines = list[tuple[int, str]]  # Each line comes with its number in the file.
Rows = list[tuple[int, list[str]]]
MAX_TITLE_LINES = 50  # The header or the first value is looked for only this far down a file.

# NaN and infinity, as C, Java, Python and Microsoft's C library print them.
NON_FINITE = r"(?ai:nan(?:\(\w{0,12}\))?|inf(?:inity)?|∞|1\.#(?:inf|ind|[qs]nan)0*)"
NUMBER = rf"[-+−]?(?:{NON_FINITE}|(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][-+−]?[0-9]+)?[fF]?)"
_NUMBER = re.compile(NUMBER)
# Terminal colours, stray byte-order and end-of-file marks, and the fences of pasted Markdown are removed.
_MARKUP = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\ufeff\x1a]|^```\w*", re.MULTILINE)
# Windows PowerShell writes UTF-16. The marks of UTF-32 come first, since one of them starts like that of UTF-16.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_text(path: Path) -> str:
    checked_size(path, MAX_TEXT_BYTES, "Save tensors as .npy or .bin, and keep only the relevant lines of a log")
    with reading(path, "text"):
        text = _decoded(path.read_bytes())
    if "\0" in text:
        raise InputError(f"{path.name} is not text. Name raw values .bin, or save the text as UTF-8.")
    # NFKC makes full-width digits and no-break spaces plain.
    return unicodedata.normalize("NFKC", _MARKUP.sub("", text))


def _decoded(data: bytes) -> str:
    marked = [encoding for encoding, marks in _BYTE_ORDER_MARKS.items() if data.startswith(marks)]
    for encoding in (*marked, "utf-8", "windows-1252"):  # Excel saves CSV as Windows-1252.
        with contextlib.suppress(UnicodeDecodeError):
            return data.removeprefix(codecs.BOM_UTF8).decode(encoding)
    return data.removeprefix(codecs.BOM_UTF8).decode("latin-1")


def lines_of(text: str) -> Lines:
    """The lines that are not blank."""
    return [(place, line) for place, line in enumerate(re.split(r"\r{0,2}\n|\r", text), 1) if line.strip()]


def split_table(path: Path, lines: Lines) -> Rows:
    """The rows that have something in them, as stripped cells."""
    lines = [(place, line) for place, line in lines if not re.fullmatch(r"sep=.|[-+=:|\s]+", line.strip())]
    # The last lines decide, since a title may hold any character.
    ending = [re.sub(r'"[^"]*"', "", line) for _, line in lines[-5:]]
    counts = {mark: sum(mark in (line if mark != "\t" else line.strip()) for line in ending) for mark in "\t;|,"}
    delimiter = next(
        (mark for mark, count in counts.items() if 2 * count > len(ending) or count == max(counts.values()) > 0), " "
    )
    if delimiter == "," and any(re.search(r"\d,\d+(?:[eE][-+]?\d+)? +[-+]?\d", line) for line in ending):
        delimiter = " " if not any(re.search(r"\d\.\d", line) for line in ending) else ","

    rows: Rows = []
    for place, line in lines:
        line = line.strip().strip("|") if delimiter == "|" else line.strip(" ")
        if '"' in line:
            with reading(path, "a table"):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        else:
            cells = line.split(None if delimiter == " " else delimiter)
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append((place, cells))
    margin = min((next(index for index, cell in enumerate(cells) if cell) for _, cells in rows), default=0)
    return [(place, cells[margin:]) for place, cells in rows] if margin else rows


def decimal_mark(path: Path, words: Lines) -> str:
    """The file's decimal mark. It is a comma only if the numbers show that commas cannot be separating thousands."""
    commas = [(place, word) for place, word in words if "," in word and _NUMBER.fullmatch(word)]
    if not commas:
        return "."
    points = any("." in word and _NUMBER.fullmatch(word) for _, word in words)
    if points or all(re.fullmatch(r"[-+−]?[1-9]\d{0,2},\d{3}", word) for _, word in commas):
        place, word = commas[0]
        raise InputError(
            f"{path.name}, line {place}: the comma in {word[:40]!r} could mark decimals or thousands. "
            "Write numbers with a decimal point and no thousands separator."
        )
    return ","


def number(word: str, path: Path, place: int, mark: str) -> float:
    if word.isascii() and "_" not in word:  # Python would read 1_0 as ten.
        try:
            return float(word)
        except ValueError:
            pass
    if not _NUMBER.fullmatch(word) or (mark == "." and "," in word):
        raise InputError(
            f"{path.name}, line {place}: {repr(word[:40]) if word else 'an empty cell'} is not a number. "
            "Write values such as -1.5, 2e-3, nan or inf."
        )
    plain = word.replace("−", "-").replace(",", ".").lower()
    if "inf" in plain or "∞" in plain:
        return float("-inf" if plain[0] == "-" else "inf")
    return float("nan" if "n" in plain else plain.removesuffix("f"))
