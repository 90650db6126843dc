"""Cells and rows that look like something that they are not."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bigkrr import InputError
from tests.tables import learn, write

ROWS = pd.DataFrame({"a": np.arange(30) % 7 + 0.5, "y": np.arange(30) % 5 + 0.5})
DAYS = pd.date_range("2023-11-01", periods=30)
SECONDS = np.array([day.timestamp() for day in DAYS])


def learn_rows(tmp_path, frame, **options):
    return learn(write(tmp_path, frame.to_csv(index=False)), target="y", standardize=False, **options)


@pytest.mark.parametrize(
    "levels",
    [
        ("3rd", "3rd", "1st"),
        ("4G", "5G", "LTE"),
        ("2024Q1", "2024Q1", "2024Q2"),
        ("2010-11", "2011-12", "2019-20"),
    ],
)
def test_levels_that_resemble_units_or_dates_are_one_hot(tmp_path, levels):
    frame = ROWS.assign(k=levels * 10)
    assert_array_equal(learn_rows(tmp_path, frame).train.X.read()[:, 1:], pd.get_dummies(frame.k))


def test_one_slip_among_few_amounts_is_still_an_error(tmp_path):
    frame = ROWS.assign(k=["5 kg", "7 kg"] * 14 + ["5 kg", "5 kh"])
    with pytest.raises(InputError, match=r'(?s)line 31.*"5 kh".*--categorical k'):
        learn_rows(tmp_path, frame)


def test_a_year_that_may_come_first_needs_the_flag(tmp_path):
    with pytest.raises(InputError, match="--date-order ymd or --date-order dmy"):
        learn_rows(tmp_path, ROWS.assign(t=DAYS.strftime("%y-%m-%d")))
    assert_allclose(
        learn_rows(tmp_path, ROWS.assign(t=DAYS.strftime("%d-%m-%y"))).train.X.read()[:, 1], SECONDS
    )


@pytest.mark.parametrize(("form", "order"), [("%y-%m-%d", "ymd"), ("%y.%m.%d", "ymd"), ("%m.%d.%Y", "mdy")])
def test_a_named_date_order_holds_at_fit_and_at_predict(tmp_path, form, order):
    frame = ROWS.assign(t=DAYS.strftime(form))
    data = learn_rows(tmp_path, frame, date_order=order)
    assert_allclose(data.train.X.read()[:, 1], SECONDS)
    assert_allclose(data.encoding.apply(frame[:3])[:, 1], SECONDS[:3])


def test_a_cell_that_spells_the_target_does_not_make_its_row_the_header(tmp_path):
    data = learn(write(tmp_path, ROWS.assign(flag=["Y", "N"] * 15).to_csv()), target="y", drop="column0")
    assert_array_equal(data.train.y.read()[:, 0], ROWS.y)


def test_a_nearly_empty_first_row_is_not_a_title(tmp_path):
    data = learn(write(tmp_path, "u,,,\nv,1,2,3\nu,2,1,4\nv,4,4,5\n"), target="column3")
    assert "Rows dropped for having no target: 1." in data.encoding.notes


def test_the_header_of_savetxt_names_its_first_column(tmp_path):
    np.savetxt(tmp_path / "t.csv", ROWS[["y", "a"]], delimiter=",", header="y,a")
    assert_array_equal(learn(tmp_path / "t.csv", target="y").train.y.read()[:, 0], ROWS.y)


def test_the_rule_for_empty_cells_holds_for_a_column_that_begins_empty(tmp_path):
    frame = ROWS.assign(late=np.where(ROWS.index < 10, np.nan, ROWS.a**2), never=np.nan)
    frame[:10].to_csv(tmp_path / "1.csv", index=False)
    frame[10:].to_csv(tmp_path / "2.csv", index=False)
    kept = learn(tmp_path, target="y", missing="drop", standardize=False).train.X.read()
    assert_allclose(kept, frame[10:][["a", "late"]])
    with pytest.raises(InputError, match=r'1\.csv, line 2: column "late" is empty'):
        learn(tmp_path, target="y", missing="error")
