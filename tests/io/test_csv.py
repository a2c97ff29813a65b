import codecs
import math
import os
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.testing import assert_close

from worldnets.io.csv import load_csv, save_csv

PLAIN = "0.5,-1.25,3\n1234.5,0.001,-2e-05\n"
GERMAN = PLAIN.replace(",", ";").replace(".", ",")
TABLE = [[0.5, -1.25, 3], [1234.5, 0.001, -2e-05]]
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8, torch.uint64]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.csv"


@pytest.fixture
def load(path):
    def load(content, dtype=torch.float64, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_csv(path, dtype, **options).tolist()

    return load


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@given(rows=st.integers(1, 300), columns=st.integers(1, 3))
def test_any_bit_pattern_round_trips(path, dtype, rows, columns):
    tensor = torch.randint(256, (rows, columns * dtype.itemsize), dtype=torch.uint8).view(dtype)
    save_csv(tensor, path)
    assert_close(load_csv(path, dtype), tensor, atol=0, rtol=0, equal_nan=True)


def test_extremes_bools_and_vectors_round_trip(path):
    values = [0.1, 1e300, 5e-324, -0.0, math.inf, -math.inf]
    save_csv(torch.tensor(values, dtype=torch.float64, requires_grad=True), path)
    assert repr(load_csv(path, torch.float64).tolist()) == repr([values])
    assert np.loadtxt(path, delimiter=",").tolist() == values
    save_csv(np.eye(2, dtype=bool), path)
    assert load_csv(path, torch.bool).tolist() == [[True, False], [False, True]]
    assert load_csv(path).dtype == torch.float32


@pytest.mark.parametrize(
    "tensor", [torch.ones(2, 2, 2), torch.ones(()), torch.ones(0, 3), torch.ones(2) * 1j]
)
def test_an_unsuitable_tensor_leaves_the_old_file(path, tensor):
    path.write_text("old")
    with pytest.raises(ValueError, match="1-D or 2-D"):
        save_csv(tensor, path)
    assert path.read_text() == "old"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full(_):
        raise OSError("No space left")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save_csv(torch.ones(3), path)
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


SAVED = {
    "bom": codecs.BOM_UTF8 + PLAIN.encode(),
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "no last newline": PLAIN.strip(),
    "tabs": PLAIN.replace(",", "\t"),
    "spaces": "# x y z\n  " + PLAIN.replace(",", "   "),
    "padded": PLAIN.replace(",", " ,\t"),
    "semicolons": PLAIN.replace(",", ";"),
    "decimal commas": GERMAN,
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "quoted decimal commas": '"0,5","-1,25",3\n"1234,5","0,001",-2e-05',
    "thousands commas": PLAIN.replace("1234.5", '"1,234.5"'),
    "thousands points": GERMAN.replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1234", "1\u202f234"),
    "typeset minus": PLAIN.replace("-", "\u2212"),
    "full-width digits": PLAIN.replace("0.5", "\uff10\uff0e\uff15"),
    "closing commas": "x,y,z,\n" + PLAIN.replace("\n", ",\n"),
    "closing semicolons": "x;y;z\n" + GERMAN.replace("\n", ";;\n"),
    "closing tabs": PLAIN.replace("\n", ",\n").replace(",", "\t"),
    "code fence": f"```\n{PLAIN}```\n",
    "end-of-file mark": PLAIN + "\n" * 80 + "\x1a",
    "another code page above": ("\u0403\u040f,y,z\n" + PLAIN).encode("cp1251"),
    "blank rows": "\n" + PLAIN.replace("\n", "\n \n,,\n"),
    "header": "x1,x2,x3\n" + PLAIN,
    "wrapped header": '"width\n(m)",y,z\n' + PLAIN,
    "title and header": "Weights; run 3\n\nx,y,z\n" + PLAIN,
    "padded title": "Weights, 2nd layer;;\n" + GERMAN,
    "sep line": "sep=;\n" + GERMAN,
    "windows-1252": ("Größe;y;z\n" + GERMAN).encode("cp1252"),
    **{name: PLAIN.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them_load_to_the_same_tensor(load, content):
    assert load(content) == TABLE


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        ("1\t2,500\n", "line 1: '2,500' is ambiguous", {"decimal": "."}, [[1, 2500]]),
        ("1;2\n3;2.500\n", "line 2: '2.500' is ambiguous", {"decimal": ","}, [[1, 2], [3, 2500]]),
        ("1,5\n0,05\n", "line 2: '0,05' is ambiguous", {"decimal": ","}, [[1.5], [0.05]]),
        ("1,05\n", "line 1: '1,05' is ambiguous", {"delimiter": ","}, [[1, 5]]),
        ("0,1\n0.5,1.5\n", "line 1: .*skip_rows=1", {"skip_rows": 1}, [[0.5, 1.5]]),
        ("0,1\n0.5,1.5\n", "line 1: .*skip_rows=0", {"skip_rows": 0}, [[0, 1], [0.5, 1.5]]),
        ("name,2024\n1,2\n", "line 1: .*skip_rows=1", {"skip_rows": 1}, [[1, 2]]),
        ("x\nabout 0.5\n1\n", "line 2: .*mistyped", {"skip_rows": 2}, [[1]]),
    ],
)
def test_an_ambiguous_file_names_the_line_and_the_option(load, content, message, options, expected):
    with pytest.raises(ValueError, match=message):
        load(content)
    assert load(content, **options) == expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("above", ["", "\u00b0C;\u00b5m\n", "1;2\n" * 6000], ids=len)
def test_one_unusual_character_in_a_short_or_long_file(load, above, encoding):
    assert load("7\n".encode(encoding)) == [[7]]
    assert load(f"{above}1\u2019234;2".encode(encoding))[-1] == [1234, 2]


def test_another_encoding_can_be_stated(load):
    content = "1\u2019234;2".encode("mac-roman")
    with pytest.raises(ValueError, match="line 1: column 1"):
        load(content)
    assert load(content, encoding="mac-roman") == [[1234, 2]]
    with pytest.raises(ValueError, match="in the encoding 'excel'"):
        load(content, encoding="excel")


def test_two_columns_of_integers_are_two_columns(load):
    assert load("1,2\n3,4\n") == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,2\n\n3\n", ", line 3: this row has 1 cells, but line 1 has 2"),
        ("1,2,3\n4,,6\n", ", line 2: column 2 is empty"),
        ("x,y,z\n1,2,\n", ", line 2: column 3 is empty"),
        ("1,2,\n3,4,5\n", ", line 1: column 3 is empty, but line 2"),
        ("1,2,\n3,,\n", ", line 2: column 2 is empty"),
        ("1\n(2.5)\n", ", line 2: .* sign is ambiguous"),
        ('x\n""\n1\n', ", line 2: column 1 is empty"),
        ("N/A\n1\n", ", line 1: column 1 holds 'N/A'"),
        ("1,2\n3,1_0\n", ", line 2: column 2 holds '1_0'"),
        ("1,2\nx,y\n3,4\n", ", line 2: column 1 holds 'x'"),
        ("1,5;2\n1.5;2\n", ", line 2: column 1 holds '1.5'"),
        ('"title\n1,2\nend"\n3,4\n', ", line 1: a quotation mark"),
        ("1\n1e999\n", ", line 2: .* does not fit"),
        pytest.param("1\n" + "9" * 200_000, ", line 2: field larger", id="huge cell"),
        ("", " holds no rows of numbers.$"),
        ("about 0.5,-1.25\n", " holds no rows.* taken for a heading"),
        ("x,y\n", " holds no rows"),
        (b"PK\x03\x04\x14\x00\x06\x08\x08\x21", " is not text"),
        (PLAIN.encode("utf-16")[:-1], ", line 2: column 3 holds"),
    ],
)
def test_a_damaged_file_names_the_line_and_the_cause(load, content, message):
    with pytest.raises(ValueError, match="table.csv" + message):
        load(content)


@pytest.mark.parametrize(
    ("cell", "dtype"),
    [("1e300", torch.float32), ("70000", torch.float16), ("256", torch.uint8), ("2", torch.bool)]
    + [(cell, torch.int64) for cell in ("1.5", "nan", "1e999999999", "9" * 5000)],
    ids=lambda value: str(value)[:14],
)
def test_a_value_that_the_dtype_cannot_hold_is_refused(load, cell, dtype):
    with pytest.raises(ValueError, match=f"line 2: .* does not fit {dtype}"):
        load(f"1\n{cell}\n", dtype)


def test_other_spellings_of_whole_numbers_are_exact(load):
    assert load("9007199254740993.0,1e3,TRUE", torch.int64) == [[2**53 + 1, 1000, 1]]


@given(st.text('01.,;-e"\t \r\nx#', max_size=20))
@example('""')
def test_any_text_gives_a_table_or_names_the_file(load, text):
    try:
        assert load(text)[0]
    except ValueError as error:
        assert "table.csv" in str(error)


def test_a_file_over_the_limit_is_refused_unread(path, load):
    assert load(PLAIN, max_bytes=len(PLAIN)) == TABLE
    with pytest.raises(ValueError, match="max_bytes"):
        load(PLAIN, max_bytes=len(PLAIN) - 1)
    os.truncate(path, 2**28 + 1)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="over the limit of 268,435,456"):
            load_csv(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
