import csv
import gzip
import io
import re
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from bigkrr import BudgetError, InputError
from bigkrr.data.tables.header import MAX_COLUMNS
from bigkrr.data.tables.layout import MAX_LINE_CHARACTERS, find_layout
from bigkrr.data.tables.table import ReadOptions
from bigkrr.data.tables.text import BLOCK_CHARACTERS, Lines
from bigkrr.runtime.machine import resident_bytes
from tests.tables import inputs, learn, make_sales, sales_features, write

SALES = make_sales()
CLEAN = SALES.to_csv(index=False)
LONG = "z" * (BLOCK_CHARACTERS // 45)  # Fifty such cells reach into the second block.
HEADER, _, BODY = CLEAN.partition("\n")


def saved(**options):
    return SALES.to_csv(index=False, **options)


def respelled(column, spell, **options):
    return SALES.assign(**{column: SALES[column].map(spell, na_action="ignore")}).to_csv(
        index=False, **options
    )


FORMS = {
    "clean": CLEAN,
    "semicolons and decimal commas": saved(sep=";", decimal=","),
    "quoted decimal commas": saved(decimal=","),
    "tabs": saved(sep="\t"),
    "pipes": saved(sep="|"),
    "aligned with blanks": saved(sep=" ", na_rep="NA", date_format="%Y-%m-%dT%H:%M").replace(" ", " \t  "),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "space before quotes": saved(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "spaces around cells": CLEAN.replace(",", " , "),
    "BOM and CRLF": "\ufeff" + saved(lineterminator="\r\n"),
    "CR": saved(lineterminator="\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 7),
    "no last line end": CLEAN.rstrip(),
    "title": "Sales, 2024\n\n" + CLEAN,
    "padded title that names the target": "price,,,,\nExported,2025-01-01,,,\n,,,,\n" + CLEAN,
    "title above decimal commas": "Sales\nsep=;\n" + saved(sep=";", decimal=","),
    "empty rows": f"{HEADER}\n\n,,,,\n   \n{BODY}\n,,,,\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "capitals": CLEAN.upper(),
    **{f"missing as {word}": saved(na_rep=word) for word in ("NA", "n/a", "NULL", "#N/A", "?", "-", "None")},
    "thousands commas": respelled("area", "{:,.2f}".format),
    "thousands points": respelled("area", lambda v: f"{v:_.2f}".replace(".", ",").replace("_", "."), sep=";"),
    "thousands spaces": respelled("area", lambda v: f"{v:_.2f}".replace("_", "\xa0")),
    "currency": respelled("area", "${:,.2f}".format),
    "units": respelled("area", "{} m²".format),
    "per cent": respelled("area", "{}%".format),
    "brackets": respelled("change", lambda v: f"({-v})" if v < 0 else v),
    "minus signs": respelled("change", lambda v: str(v).replace("-", "−")),
    **{
        f"dates as {form}": saved(date_format=form)
        for form in (
            "%d/%m/%Y %H:%M",
            "%m/%d/%y %I:%M %p",
            "%d.%m.%Y %H:%M:%S",
            "%Y/%m/%d %H:%M",
            "%d-%b-%Y %H:%M",
            "%A, %B %d, %Y %H:%M",
            "%Y-%m-%dT%H:%M:%S.%fZ",
        )
    },
    "two zones": respelled(
        "sold", lambda t: t.tz_localize("UTC").tz_convert("Europe/Oslo").strftime("%d %b %Y %H:%M %z")
    ),
}


def assert_is_sales(data):
    assert_allclose(data.train.X.read(), sales_features(SALES), atol=1e-9)
    assert_allclose(data.train.y.read()[:, 0], SALES.price)


@pytest.mark.parametrize("form", FORMS)
def test_every_saved_form_gives_the_same_rows(tmp_path, form):
    assert_is_sales(learn(write(tmp_path, FORMS[form]), target="price"))


def test_packed_files_and_odd_paths(tmp_path):
    assert_is_sales(
        learn(write(tmp_path, gzip.compress(CLEAN.encode()), 'it\'s [1] "a".CSV.GZ'), target="price")
    )
    with zipfile.ZipFile(tmp_path / "sales.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in {"README.txt": "Hello", "__MACOSX/._a.csv": "x", "in/a.csv": CLEAN}.items():
            archive.writestr(name, content)
    assert_is_sales(learn(tmp_path / "sales.zip", target="price"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_is_named_and_never_guessed(tmp_path, encoding):
    path = write(tmp_path, CLEAN.encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        learn(path, target="price")
    assert_is_sales(learn(path, target="price", encoding=encoding))


def test_files_without_a_header(tmp_path):
    assert_is_sales(learn(write(tmp_path, BODY), target="column4"))
    assert_is_sales(learn(write(tmp_path, CLEAN), target="column4", no_header=True, skip_rows=1))
    with pytest.raises(InputError, match="column0 to column4"):
        learn(write(tmp_path, BODY), target=str(SALES.price[5]))  # A later row must not pass for the header.


def test_several_files_are_matched_by_name(tmp_path):
    write(tmp_path, SALES[:25].to_csv(index=False), "part-2.csv")
    write(tmp_path, SALES[25:].iloc[:, ::-1].to_csv(index=False, sep="\t"), "part-10.csv")
    assert_is_sales(learn(tmp_path / "part-*.csv", target="price"))


@pytest.mark.parametrize(
    ("cells", "flag", "options", "values"),
    [
        (["1,234", "2,500"], "--decimal", {"decimal": ","}, [1.234, 2.5]),
        (["1.234", "2.500"], "--decimal", {"thousands": "."}, [1234, 2500]),
        (["01/02/1970", "03/01/1970"], "--date-order", {"date_order": "dmy"}, [31 * 86400, 2 * 86400]),
        (["01/02/1970", "03/01/1970"], "--date-order", {"date_order": "mdy"}, [86400, 59 * 86400]),
    ],
)
def test_an_ambiguous_form_names_its_flag(tmp_path, cells, flag, options, values):
    path = write(tmp_path, "x;y\n" + "".join(f"{cell};1\n" for cell in cells))
    with pytest.raises(InputError, match=f'(?s)line 2: column "x" holds "{cells[0]}".*{flag}'):
        learn(path, target="y")
    assert_allclose(learn(path, target="y", standardize=False, **options).train.X.read()[:, 0], values)


@pytest.mark.parametrize(
    ("early", "late", "values"),
    [
        ("1", "3.7", (1, 3.7)),
        ("", "2", (2, 2)),
        ("none", "2", (2, 2)),
        ("1,234", "0,5", (1.234, 0.5)),
        ("1,234", "12.5", (1234, 12.5)),
        ("02/01/1970", "13/01/1970", (86400, 12 * 86400)),
    ],
)
def test_late_rows_settle_what_early_ones_leave_open(tmp_path, early, late, values):
    rows = f"{early};1;{LONG}\n" * 50 + f"{late};2;a\n{late};3;a\n" + "9;4;a\n-5;4;a\n" * (late == "2")
    data = learn(write(tmp_path, f"x;y;t\n{rows}"), target="y", drop="t", standardize=False)
    assert_allclose(data.train.X.read()[[0, 50], 0], values)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("12 EUR,a,1", 'line 903: column "x" holds "12 EUR" among numbers.\n.*--drop x'),
        ('"1,5",a,1', 'line 903: column "x" holds "1,5" among numbers'),
        ("-inf,a,1", 'line 903: column "x" holds "-inf", which is infinite'),
        ("1,a,#DIV/0!", r'line 903: column "y" holds "#DIV/0!" among numbers.\nCorrect the cell\.'),
        ("1,a", "line 903: the row has 2 cell"),
        ("1,a,2,3", "line 903: the row has 4 cell"),
        ('1,a,"2', "line 903: a quote is not closed"),
    ],
)
@pytest.mark.slow
def test_a_bad_row_is_named_by_its_line(tmp_path, row, message):
    before = "Title\nx,t,y\n" + f'1.5,"two{LONG}\nlines",2\n\n' * 100 + "2.5,#b,3\n" * 600
    with pytest.raises(InputError, match=f"deep.csv, {message}"):
        learn(write(tmp_path, f"{before}{row}\n" + "1,a,2\n" * 5, "deep.csv"), target="y")


def test_an_open_quote_in_the_last_column_swallows_no_rows(tmp_path):
    with pytest.raises(InputError, match="line 3: a quote is not closed"):
        learn(write(tmp_path, 'x,y,t\n1,2,a\n2,3,"b\n3,4,a\n4,5,b\n'), target="y")


def test_a_column_that_turns_out_to_be_numbers_is_not_text(tmp_path):
    with pytest.raises(InputError, match='line 2: column "x" holds "low" among numbers'):
        learn(write(tmp_path, "x,y,t\n" + f"low,1,{LONG}\n" * 50 + "3,2,a\n" * 150), target="y", drop="t")


@pytest.mark.parametrize(
    ("content", "target", "X"),
    [
        ("x,y\n19700102,1\n19700201,2\n", "y", [[86400], [31 * 86400]]),
        ("x,y\n10:30,1\n1:00 pm,2\n", "y", [[37800], [46800]]),
        ("# From numpy\n# x y\n1 2\n3 4\n5 7\n", "y", [[1], [3], [5]]),
        ("a,,,2\nb,4,5,6\nb,8,9,1\n", "column3", [[1, 0, 6, 7], [0, 1, 4, 5], [0, 1, 8, 9]]),
        ("2019,2020,y\n1,2,3\n4,5,6\n", "y", [[1, 2], [4, 5]]),
    ],
)
def test_small_files_that_invite_a_misreading(tmp_path, content, target, X):
    assert_allclose(learn(write(tmp_path, content), target=target, standardize=False).train.X.read(), X)


@pytest.mark.parametrize(
    "cells",
    [
        ("5k", "2k", "300"),
        ("5 km", "2 km", "300 m"),
        ("01/31/2024", "01/30/2024", "31/01/2024"),
        ("2024-02-01", "2024-02-02", "2024-02-30"),
        ("2024-02-01", "2024-02-02", "2024-02-03 10:00 IST"),
    ],
)
def test_a_cell_in_another_spelling_than_its_column_is_refused(tmp_path, cells):
    with pytest.raises(InputError, match=f'line 4: column "x" holds "{cells[2]}"'):
        learn(write(tmp_path, "x,y\n" + "".join(f"{cell},1\n" for cell in cells)), target="y")


def test_a_file_too_wide_for_the_budget_is_refused(tmp_path):
    with pytest.raises(BudgetError, match="60,001 columns"):
        learn(write(tmp_path, "y" + ",x" * 60_000), target="y", memory_limit=resident_bytes() + 10**8)


def test_a_row_of_totals_is_refused(tmp_path):
    totals = f"{SALES.area.sum()},{SALES.change.sum()},Total,,{SALES.price.sum()}\n"
    with pytest.raises(InputError, match="line 42: the last row holds the totals"):
        learn(write(tmp_path, CLEAN + totals), target="price")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: "", "is empty"),
        (lambda: "x,y\n", "has no rows"),
        (lambda: "x,x,y\n1,2,3\n", 'several columns named "x"'),
        (lambda: "x,Why\n1,2\n", 'no column "y"'),
        (lambda: "x,y\n1,2\n" + "1" * (MAX_LINE_CHARACTERS + 1), "line 3: the line is longer"),
        (lambda: "y" + ",x" * MAX_COLUMNS, "100,001 columns"),
    ],
)
def test_unusable_files_are_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        learn(write(tmp_path, content()), target="y")


def test_a_cut_archive_is_not_read_in_part(tmp_path):
    with pytest.raises(InputError, match=r"cut\.csv\.gz is damaged"):
        learn(write(tmp_path, gzip.compress(CLEAN.encode())[:-30], "cut.csv.gz"), target="price")


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    rows=st.lists(
        st.lists(st.text("ab1,;\"\n#é' ", max_size=5).map(str.strip), min_size=3, max_size=3), max_size=12
    ),
    block=st.integers(1, 60),
)
def test_cells_survive_any_quoting_and_any_block_size(tmp_path_factory, rows, block):
    buffer = io.StringIO()
    csv.writer(buffer).writerows([["p", "q", "r"], *rows])
    path = write(tmp_path_factory.mktemp("cells"), buffer.getvalue())
    batches = list(inputs(delimiter=",").open(path, "pqr").batches("pqr"))
    read = [
        row for batch in batches for row in np.array([c.to_pylist() for c in batch.cells.values()]).T.tolist()
    ]
    assert read == [row for row in rows if any(row)]
    lines = Lines(io.StringIO(path.read_text("utf-8")), path.name)
    layout = find_layout(lines.skip(1), "pqr", ReadOptions(delimiter=","))
    blocks = iter(lambda: lines.read_block(layout, block), None)
    in_blocks = [
        list(row) for cells, *_ in blocks for row in zip(*(c.to_pylist() for c in cells), strict=True)
    ]
    assert [row for row in in_blocks if any(row)] == read
