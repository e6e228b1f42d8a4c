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
    message = rf"row {row}: .*seems to have no header. Set `header: false` .*a column number"
    with pytest.raises(InputError, match=message):
        READERS["csv"](path=save(content), label=label)


def test_a_class_given_as_the_label_below_a_real_header(save):
    with pytest.raises(InputError, match=r"row 2: .* Set `label` to one of a, b, species"):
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
    assert (train.description["features"], train.doubts) == (features, [])
    assert (x.tolist(), y.tolist()) == ([[0.5, 1.5], [2.5, 0.5]], [1, 0])


def test_years_may_head_numbers_like_them(save, collated):
    path = save("2020,2021\n2020,1999\n1800,2021\n")
    train, _ = READERS["csv"](path=path, label=2021, task="regression")
    assert collated(train)[1].tolist() == [[1999], [2021]]


@pytest.mark.filterwarnings("ignore:.*is read as the header")
@pytest.mark.parametrize("head", ["a,b,label", "400,410,label", "0,1,label"])
def test_a_class_may_share_the_name_of_its_column(save, head):
    train, _ = READERS["csv"](path=save(f"{head}\n" + FLOWERS.replace("setosa", "label")))
    assert (len(train), train.description["classes"]) == (4, ["label", "other"])


@pytest.mark.parametrize(
    ("content", "label"),
    [
        ("1,2,3,4\n2,1,5,3\n3,3,1,4\n", 4),
        ("0,1\n1,0\n3,1\n", 1),
        ("0.5,0.1,0.9,label\n0.3,0.2,0.7,a\n0.6,0.4,0.8,b\n", "label"),
        ("5.5,2.5,rare\n5.1,3.5,a\n4.9,3.0,b\n", "rare"),
    ],
)
def test_a_row_that_may_be_either_is_the_header_with_a_warning(save, content, label):
    with pytest.warns(UserWarning, match="row 1 is read as the header.*`header: false`"):
        train, _ = READERS["csv"](path=save(content), label=label)
    assert (len(train), len(train.doubts)) == (2, 1)


@pytest.mark.filterwarnings("ignore:.*is read as the header")
def test_a_validation_table_is_checked_unless_it_has_the_training_header(save):
    path = save("1,2,label\n0.5,1.5,label\n2.5,0.5,other\n")
    rows = "3,1,other\n2,2,label\n"
    with pytest.raises(InputError, match=r"v\.csv, row 2: .*no header"):
        READERS["csv"](path=path, validation_path=save(rows, "v.csv"))
    assert len(READERS["csv"](path=path, validation_path=save("1,2,label\n" + rows, "v"))[1]) == 2


def test_prediction_loses_no_row_to_a_class_called_label(save, read_arrays, pixels):
    description = read_arrays(pixels(2, 2))[0].description
    with pytest.raises(InputError, match="3 columns of inputs, but the model takes 2"):
        read_inputs(save(FLOWERS.replace("setosa", "label")), description)
    assert read_inputs(save("0,1,label\n" + FLOWERS), description).names == [2, 3, 4, 5]


def test_an_image_list_loses_no_row_to_a_class_called_label(save, save_image, pixels):
    save_image("a.png", pixels(2, 2))
    assert len(READERS["image_list"](path=save("a.png other\na.png label\n"))[0]) == 2
