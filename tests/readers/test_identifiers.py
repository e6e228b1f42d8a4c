import csv
import re

import numpy as np
import pytest

from dpar import InputError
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
        return READERS["csv"](path=tmp_path / "t.csv", header=header, **options)[0]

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
    "several rows each": ("patient_id", COUNTER // 5),
    "some twice": ("Sample code number", np.r_[drawn(10**7), drawn(10**7)[:12]]),
    **{
        name: (name, drawn(10**7))
        for name in ["id", "PassengerId", "customer_id", "USERID", "index", "No.", "row", "S.No"]
    },
}


@pytest.mark.parametrize("kind", IDENTIFIERS)
def test_an_identifier_is_refused_and_both_answers_work(read, collated, kind):
    name, values = IDENTIFIERS[kind]
    with pytest.raises(InputError, match=f"t.csv: column {name!r} seems.*`ignore: .*`keep: "):
        read({name: values})
    assert read({name: values}, ignore=[name]).description["features"] == ["length"]
    train = read({name: values}, keep=[name.swapcase()])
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
    **{
        name: (name, drawn(10**6))
        for name in ["price", "width", "humid", "valid", "heat_index", "Reynolds number", "NO"]
    },
}


@pytest.mark.parametrize("kind", FEATURES)
def test_real_features_are_not_refused(read, kind):
    assert read(dict([FEATURES[kind]])).description["features"] == [FEATURES[kind][0], "length"]


def test_the_only_feature_may_count_unless_it_is_named_as_an_identifier(read):
    assert read({"x": COUNTER}, ignore=["length"]).description["features"] == ["x"]
    with pytest.raises(InputError, match="'Id' seems"):
        read({"Id": COUNTER}, ignore=["length"])


def test_one_refusal_has_them_all_and_what_is_set_already(read):
    columns = dict.fromkeys(["Id", "note", "day", "row"], COUNTER)
    with pytest.raises(InputError, match="columns 'Id', 'row' seem") as refusal:
        read(columns, ignore=["note"], keep=["day"])
    options = ['ignore: ["note", "Id", "row"]', 'keep: ["day", "Id", "row"]']
    assert re.findall("`(.*?)`", str(refusal.value)) == options
    with pytest.raises(InputError, match="`keep` lists 'Id', which is not a feature"):
        read(columns, ignore=["Id"], keep=["Id"])


def test_a_table_without_a_header_gets_the_number(read):
    with pytest.raises(InputError, match=r'`ignore: \["2"\]`'):
        read({"a": COUNTER % 3, "b": COUNTER}, header=False, label=4)


def test_the_option_can_be_pasted(tmp_path, read):
    names = ["No", "null", "#", "a, b", "x: [1]", 'a "b"', "007", "1e3", "7", "番号", "a\\b", "*"]
    columns = dict.fromkeys(names, COUNTER)
    with pytest.raises(InputError) as refusal:
        read(columns)
    answers = re.findall("`(.*?)`", str(refusal.value))
    for option, features in zip(answers, (["length"], [*names, "length"]), strict=True):
        data = make_config(tmp_path, data=f"{{name: csv, path: t.csv, {option}}}").resolved()[
            "data"
        ]
        key = option.partition(":")[0]
        assert read(columns, **{key: data[key]}).description["features"] == features
