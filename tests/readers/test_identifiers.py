import csv
import re
import warnings

import numpy as np
import pytest

from dpar.readers import READERS
from tests.support.configs import make_config

ROWS = 150
COUNTER = np.arange(ROWS)


def drawn(high, *, repeats=False):
    return np.random.default_rng(0).choice(high, ROWS, replace=repeats)


@pytest.fixture
def read(tmp_path):
    """Saves these columns beside a real feature and a label, and reads them."""

    def read(columns, *, header=True, **options):
        rows = np.arange(len(next(iter(columns.values()))))
        columns = {**columns, "length": rows % 7 + 0.5, "label": rows % 2}
        with (tmp_path / "t.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([columns] * header + [*zip(*columns.values(), strict=True)])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train, _ = READERS["csv"](path=tmp_path / "t.csv", header=header, **options)
        assert [str(warning.message) for warning in caught] == train.doubts
        return train

    return read


IDENTIFIERS = {
    "from 1": ("n", COUNTER + 1),
    "from 0": ("n", COUNTER),
    "from anywhere": ("n", COUNTER + 892),
    "descending": ("n", COUNTER[::-1]),
    "shuffled": ("n", drawn(ROWS)),
    "filtered": ("n", np.sort(drawn(4 * ROWS))),
    "filtered and shuffled": ("n", drawn(2 * ROWS)),
    "a row twice": ("n", np.r_[COUNTER, 149]),
    "short": ("n", COUNTER[:8]),
    "tiny but named": ("Id", COUNTER[:4] + 1),
    "some twice": ("Sample code number", np.r_[drawn(10**7), drawn(10**7)[:12]]),
    **{
        name: (name, drawn(10**7))
        for name in ["id", "PassengerId", "customer_id", "USERID", "index", "No.", "row", "S.No"]
    },
}


@pytest.mark.parametrize("kind", IDENTIFIERS)
def test_an_identifier_is_named_and_kept(read, collated, kind):
    name, values = IDENTIFIERS[kind]
    train = read({name: values})
    (doubt,) = train.doubts
    assert f"t.csv: column {name!r} seems" in doubt
    assert collated(train)[0][:, 0].tolist() == values.tolist()
    assert train.description == read({name: values}, features=[name, "length"]).description


FEATURES = {
    "sorted measurement": ("height", np.sort(drawn(60, repeats=True)) + 140),
    "sorted and distinct": ("weight", np.sort(drawn(5000))),
    "sorted fractions": ("depth", COUNTER + 0.5),
    "a grid": ("dose", 5 * COUNTER),
    "years": ("year", COUNTER + 1870),
    "days of the month": ("day", COUNTER % 31 + 1),
    "categories": ("category_id", drawn(12, repeats=True)),
    "tiny": ("rooms", COUNTER[:5] + 1),
    "tiny categories": ("category_id", np.array([3, 1, 7, 2, 9])),
    **{
        name: (name, drawn(10**6))
        for name in ["price", "width", "humid", "valid", "heat_index", "Reynolds number", "NO"]
    },
}


@pytest.mark.parametrize("kind", FEATURES)
def test_real_features_raise_no_doubt(read, kind):
    assert read(dict([FEATURES[kind]])).doubts == []


def test_chosen_columns_raise_no_doubt(read):
    assert read({"Id": COUNTER}, features=["Id", "length"]).doubts == []
    assert read({"x": COUNTER}, ignore=["length"]).doubts == []


def test_one_warning_has_them_all_and_what_is_ignored_already(read):
    (doubt,) = read({"Id": COUNTER, "note": COUNTER, "row": COUNTER}, ignore=["note"]).doubts
    assert "columns 'Id', 'row' seem" in doubt
    assert "`ignore: [note, Id, row]`" in doubt


def test_a_table_without_a_header_gets_the_number(read):
    (doubt,) = read({"a": COUNTER % 3, "b": COUNTER}, header=False, label=4).doubts
    assert "`ignore: [2]`" in doubt


def test_the_option_can_be_pasted(tmp_path, read):
    names = ["No", "null", "#", "a, b", "x: [1]", 'a "b"', "007", "1e3", "7", "番号", "a\\b", "*"]
    columns = dict.fromkeys(names, COUNTER)
    (option,) = re.findall("`(ignore: .*?)`", read(columns).doubts[0])
    config = make_config(tmp_path, data=f"{{name: csv, path: t.csv, {option}}}")
    train = read(columns, ignore=config.resolved()["data"]["ignore"])
    assert (train.description["features"], train.doubts) == (["length"], [])
