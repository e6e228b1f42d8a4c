import numpy as np
import pytest

from dpar import InputError
from dpar.readers import READERS, read_inputs

FLOWERS = "5.1,3.5,setosa\n4.9,3.0,setosa\n7.0,3.2,other\n6.4,3.1,other\n"


@pytest.fixture
def save(tmp_path):
    def save(content, name="t.csv"):
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("content", "label", "row"),
    [
        (FLOWERS, "setosa", 1),
        (FLOWERS, "Other", 3),
        ("Flowers\n\n" + FLOWERS, "setosa", 3),
        (FLOWERS.replace("setosa", "label"), "label", 1),
        (FLOWERS.replace(",", ";").replace(".", ","), "other", 3),
        (FLOWERS + "5.5,2.5,rare\n", "rare", 5),
        ("1,2,yes\n" + "3,4,no\n2,2,no\n1,1,no\n" * 2000 + "2,5,yes\n", "yes", 1),
        ("1,2,3,yes\n4,1,2,no\n2,2,5,yes\n", "yes", 1),
        ("ann,31,no\nbob,45,yes\ncy,28,yes\n", "yes", 2),
        ("true,false,no\nfalse,true,yes\ntrue,true,yes\n", "yes", 2),
        ("3,1\n1,0\n0,1\n", 1, 1),
        ("3,4,5,6\n5,2,7,1\n1,6,2,8\n", 4, 1),
        ("cat,1\ndog,3\ncat,2\n", 1, 1),
        ("5.1,4,1.4,0\n4.9,3,1.3,1\n", 4, 1),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_sample_is_not_taken_for_the_header(save, content, label, row):
    message = rf"row {row} .*may be a sample.*`header_row: {row}`.*`header: false` .*column number"
    with pytest.raises(InputError, match=message):
        READERS["csv"](path=save(content), label=label)


def test_a_class_given_as_the_label_below_a_real_header(save):
    with pytest.raises(InputError, match=r"row 2 .* set `label` to one of a, b, species"):
        READERS["csv"](path=save("a,b,species\n" + FLOWERS), label="setosa")


@pytest.mark.parametrize(
    ("head", "label", "features"),
    [
        ("0,1,2", 2, ["0", "1"]),
        ("2019,2020,2021", 2021, ["2019", "2020"]),
        ("400.5,410.2,label", "label", ["400.5", "410.2"]),
        ("7157,1956,label", "label", ["7157", "1956"]),
        ("Spectra of 2024\n1,2,3\n400,410,label", "label", ["400", "410"]),
        ("a,2,3", 3, ["a", "2"]),
    ],
)
def test_numbers_may_name_the_columns(save, collated, head, label, features):
    train, _ = READERS["csv"](path=save(f"{head}\n0.5,1.5,1\n2.5,0.5,0\n"), label=label)
    x, y = collated(train)
    assert train.description["features"] == features
    assert (x.tolist(), y.tolist()) == ([[0.5, 1.5], [2.5, 0.5]], [1, 0])


def test_years_may_head_numbers_like_them(save, collated):
    path = save("2020,2021\n2020,1999\n1800,2021\n")
    train, _ = READERS["csv"](path=path, label=2021, task="regression")
    assert collated(train)[1].tolist() == [[1999], [2021]]


@pytest.mark.parametrize(("head", "row"), [("a,b,label", None), ("400,410,label", 1)])
def test_a_class_may_share_the_name_of_its_column(save, head, row):
    path = save(f"{head}\n" + FLOWERS.replace("setosa", "label"))
    train, _ = READERS["csv"](path=path, header_row=row)
    assert (len(train), train.description["classes"]) == (4, ["label", "other"])


@pytest.mark.parametrize(
    "head", ["0,1,2,label", "1,2,3,label", "0.1,0.2,0.3,0.4,0.5,0.6,label", "6,5,4,3,2,1,label"]
)
def test_names_in_order_may_head_numbers_like_them(save, head):
    values = np.random.default_rng(0).integers(0, 9, (20, head.count(","))) / (
        1 + 9 * ("." in head)
    )
    rows = "".join(
        f"{','.join(map('{:g}'.format, x))},{'ab'[i % 2]}\n" for i, x in enumerate(values)
    )
    assert len(READERS["csv"](path=save(f"{head}\n{rows}"))[0]) == 20


@pytest.mark.parametrize(
    ("content", "label"),
    [
        ("1,2,3,4\n2,1,5,3\n3,3,1,4\n", 4),
        ("0,1\n1,0\n3,1\n", 1),
        ("9,7,5\n2,1,3\n3,3,4\n", 5),
        ("0.5,0.1,0.9,label\n0.3,0.2,0.7,a\n0.6,0.4,0.8,b\n", "label"),
        ("5.5,2.5,rare\n5.1,3.5,a\n4.9,3.0,b\n", "rare"),
        ("5,2,rare\n4,3,a\n6,1,b\n", "rare"),
    ],
)
def test_a_row_that_may_be_either_is_refused_and_both_answers_work(save, content, label):
    path, first = save(content), content.split("\n")[0].split(",")
    with pytest.raises(InputError, match=r"row 1 .*`header_row: 1`.*`header: false`"):
        READERS["csv"](path=path, label=label)
    assert len(READERS["csv"](path=path, header=False, label=len(first))[0]) == 3
    train, _ = READERS["csv"](path=path, label=label, header_row=1)
    assert (len(train), train.description["features"]) == (2, first[:-1])
    for width in (len(first), len(first) - 1):  # With and without the label's column.
        lines = [",".join(line.split(",")[:width]) for line in content.split()]
        if width > 1:
            assert read_inputs(save("\n".join(lines), "new.csv"), train.description).names == [2, 3]


def test_the_header_row_counts_as_an_editor_does(save, collated):
    path = save("Title\n\n" + "3;1;2\n" * 150 + "9;7;5\n2;1;0\n3;4;1\n")
    train, _ = READERS["csv"](path=path, label=5, header_row=153)
    assert collated(train)[0].tolist() == [[2, 1], [3, 4]]
    for options, message in [
        ({"header_row": 2}, "nothing in row 2"),
        ({"header_row": 0}, "nothing in row 0"),
        ({"header_row": 3}, "no column '5'. Its columns are: 3, 1, 2"),
        ({"header_row": 3, "header": False}, "contradicts"),
    ]:
        with pytest.raises(InputError, match=message):
            READERS["csv"](path=path, label=5, **options)


def test_a_validation_table_needs_the_training_names(save):
    options = {"path": save("1,2,label\n0.5,1.5,label\n2.5,0.5,other\n"), "header_row": 1}
    rows = "3,1,other\n2,2,label\n"
    with pytest.raises(InputError, match=r"v\.csv has no column .*of the training table"):
        READERS["csv"](**options, validation_path=save(rows, "v.csv"))
    titled = save("Held out\n2,1,label\n" + rows, "v.csv")
    assert len(READERS["csv"](**options, validation_path=titled)[1]) == 2


def test_prediction_loses_no_row_to_a_class_called_label(save, read_arrays, pixels):
    description = read_arrays(pixels(2, 2))[0].description
    with pytest.raises(InputError, match="3 columns of inputs, but the model takes 2"):
        read_inputs(save(FLOWERS.replace("setosa", "label")), description)
    assert read_inputs(save("0,1,label\n" + FLOWERS), description).names == [2, 3, 4, 5]


def test_an_image_list_loses_no_row_to_a_class_called_label(save, save_image, pixels):
    save_image("a.png", pixels(2, 2))
    assert len(READERS["image_list"](path=save("a.png other\na.png label\n"))[0]) == 2
