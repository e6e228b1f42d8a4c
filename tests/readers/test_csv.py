import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dpar import InputError
from dpar.readers import READERS, columns, read_inputs, text

CLEAN = "a,größe,label\n1.5,1200,café\n-0.25,3,big dog\n"
X = np.array([[1.5, 1200], [-0.25, 3]], np.float32)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "t.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return READERS["csv"](path=path, **options)

    return read


UNTIDY = {
    "clean": CLEAN,
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "decomposed accents": CLEAN.replace("é", "e\u0301").replace("ö", "o\u0308"),
    "semicolons": "sep=;\na;größe;label\n1,5;1.200;café\n-0,25;3;big dog",
    "quoted decimal commas": 'a,größe,label\n"1,5",1200,café\n"-0,25",3,"big dog"\n',
    "thousands": 'a,größe,label\n1.5,"1,200",café\n\u22120.25,3e0,big dog\n',
    "spaced thousands": "a|größe|label\n1,5|1\u202f200|café\n-,25|+3|big\xa0dog\n",
    "spaces": 'a  größe label\n1.5 1200 café\n-0.25   3 "big dog"\n',
    "padding": " a , größe , Label \n 1.5 , 1200 , café \n-0.25, 3, big dog\n",
    "titles": "Survey; 2024,,\nlabel,the species\n\n" + CLEAN,
    "blank rows": "\n" + CLEAN.replace("\n", ",\n,,,\n \n") + "\x1a",
    "comments": "# " + CLEAN + "# checked, twice\n",
    "joined files": CLEAN.replace("-0.25", "\ufeffa,größe,label\n-0.25"),
    "index columns": ",Unnamed: 0,a,größe,label\n0,0,1.5,1200,café\n1,1,-0.25,3,big dog\n",
    "label first": "label,a,größe\ncafé,1.5,1200\nbig dog,-0.25,3\n",
}


@pytest.mark.parametrize("form", UNTIDY)
def test_untidy_tables_give_the_clean_result(read, collated, form):
    train, _ = read(UNTIDY[form])
    x, y = collated(train)
    assert_array_equal(x, X, strict=True)
    assert y.tolist() == [1, 0]
    assert train.description["classes"] == ["big dog", "café"]
    assert train.description["features"] == ["a", "größe"]


def test_windows_1252_needs_confirming_only_where_it_spells_a_class(read):
    with pytest.raises(InputError, match=r"class 'café'.*`encoding: cp1252`"):
        read(CLEAN.encode("cp1252"))
    for options in ({"encoding": "cp1252"}, {"classes": ["big dog", "café"]}):
        found = read(CLEAN.encode("cp1252"), **options)[0].description
        assert found["fingerprint"] == read(CLEAN)[0].description["fingerprint"]
        assert found["classes"] == ["big dog", "café"]
    plain = CLEAN.replace("café", "cat").replace("1200", "1\xa0200")
    assert read(plain.encode("cp1252"))[0].description == read(plain)[0].description


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("utf-8", ["ÉTÉ", "Łódź"]),
        ("utf-8", ["ÉTÉ", "€ 5 bill"]),
        ("utf-8", ["é", "кошка"]),
        ("utf-8-sig", ["à", "γάτα"]),
        ("utf-16-le", ["ÉTÉ", "犬"]),
        ("utf-16-be", ["µg/m³", "à"]),
        ("utf-32", ["ÉTÉ", "犬"]),
    ],
)
def test_text_that_is_unlike_prose_keeps_its_encoding(read, encoding, names):
    content = "a\tlabel\n" + "".join(f"{row}\t{names[row % 2]}\n" for row in range(50))
    assert read(content.encode(encoding))[0].description["classes"] == names


def test_a_byte_order_mark_overrules_the_option(read):
    train, _ = read(CLEAN.encode("utf-8-sig"), encoding="cp1251")
    assert train.description["classes"] == ["big dog", "café"]


@pytest.mark.parametrize(("name", "encoding"), [("кошка", "cp1251"), ("ねこ", "shift_jis")])
def test_other_encodings_are_not_guessed(tmp_path, read, name, encoding):
    content = f"{name},label\n1,cat\n2,{name}\n".encode(encoding)
    with pytest.raises(InputError, match=r"t\.csv is not UTF-8.*set `encoding` to the file's own"):
        read(content)
    description = read(content, encoding=encoding)[0].description
    assert description["classes"] == ["cat", name]
    for saved_as in (encoding, "utf-8", "utf-16"):
        (tmp_path / "new.csv").write_text(f"b,{name}\n6,7\n", encoding=saved_as)
        assert read_inputs(tmp_path / "new.csv", description)[0].tolist() == [7]


@pytest.mark.parametrize(
    ("content", "options", "x", "y"),
    [
        ("a;label\n1,234;0\n", {"decimal": ","}, [[1.234]], [0]),
        ("a;label\n1,234;0\n", {"decimal": "."}, [[1234]], [0]),
        ("a;label\n1,234;1,0\n", {}, [[1.234]], [1]),
        ("a,label\n1.234,0\n", {}, [[1.234]], [0]),
        ("a,label\nTRUE,yes\nfalse,no\n", {}, [[1], [0]], [1, 0]),
        ("a:label\n1:0\n", {"delimiter": ":"}, [[1]], [0]),
        ("1,5;2,5;1\n3,5;4,5;0\n", {"header": False, "label": 3}, [[1.5, 2.5], [3.5, 4.5]], [1, 0]),
        ("0,1,2\n0,1,2\n5,6,0\n", {"label": 2}, [[0, 1], [5, 6]], [2, 0]),
        ("0,1,label\n5,6,x\n0,1,label\n7,8,y\n", {}, [[5, 6], [7, 8]], [0, 1]),
        ("id,a,b,label\nx,1,2,0\n", {"ignore": ["id"]}, [[1, 2]], [0]),
        ("id,a,b,label\nx,1,2,0\n", {"features": ["b", "a"]}, [[2, 1]], [0]),
        ("a,label\n1,NA\n2,EU\n", {"classes": ["NA", "EU"]}, [[1], [2]], [0, 1]),
        ("a,label\n1,3+\n2,1\n", {"classes": [1, 2, "3+"]}, [[1], [2]], [2, 0]),
        ("label,a\nsum,1\nmax,2\nsum,3\n", {}, [[1], [2], [3]], [1, 0, 1]),
        ("a;u;v\n1;0,5;2\n", {"task": "regression", "label": ["v", "u"]}, [[1]], [[2, 0.5]]),
    ],
)
def test_options(read, collated, content, options, x, y):
    np.testing.assert_equal(collated(read(content, **options)[0]), (np.float32(x), np.array(y)))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("Title\n\na,b,label\n1,2,0\n3,,1\n", {}, "row 5, column 'b': the value is missing"),
        ("a,label\n1,0\nNaN,1\n", {}, "row 3, column 'a': the value is missing"),
        ("a,label\n1,x\n2,\n", {}, "row 3, column 'label': the label is missing"),
        ("a,label\n1,x\n2,N/A\n", {}, "row 3, column 'label': the label is missing"),
        ("a,b,label\n1,2,0\n3,4\n1,2,0\n", {}, "row 3, column 'label': the value is missing"),
        ("a,label\n1,0\n1,5,0\n2,1\n3,1\n4,1\n", {}, "row 3: there are 3 values for 2 columns"),
        ("a,label\n1,5,0\n2,5,1\n", {}, "row 2: there are 3 values for 2 columns"),
        ("a,label\n1_0,0\n", {}, "'1_0' is not a number"),
        ("a,label\n12%,0\n", {}, "'12%' is not a number.*`ignore`"),
        ("a,label\n1e39,0\n", {}, "not a finite float32"),
        ("a;label\n1,234;0\n", {}, "row 2, column 'a': '1,234' may have .*`decimal`"),
        ("a;label\n1.234;0\n", {}, "`decimal`"),
        ("a;label\n1,5;0\n2.5;1\n", {}, "row 3, column 'a': '2.5' does not use ','"),
        ("a,label\n1,0.5\n2,1.5\n", {}, "task: regression"),
        ("a,label\n1,$5\n2,$7\n", {}, "looks like a quantity"),
        ("a,label\n1,0\n2,1\n3,l\n", {}, "row 4, column 'label': the label 'l' is unlike"),
        ("a,label\n1,cat\n2,Cat\n", {}, "row 3.* differ only in case"),
        ('a,label\n1,"cat\n2,dog\n', {}, "row 2: unexpected end of data"),
        ('a,label\n1,"cat\n2,dog"\n', {}, "row 2.* holds a line break"),
        ('a,id,label\n1,"x,0\n2,"y",1\n', {"ignore": ["id"]}, "row 2: .*Close each quoted"),
        ("a,label,id\n1,0,7\n1,7\n2,1,7\n", {"ignore": ["id"]}, "row 3.*only 2 of 3 values"),
        ("a,a,label\n1,2,0\n", {}, "columns 1 and 2 are both named 'a'"),
        ("a,,label\n1,2,0\n", {}, "column 2 has a value but no name"),
        ("a,lable\n1,0\n", {}, "did you mean 'lable'"),
        ("5,1,0\n7,3,1\n", {}, "`header: false`"),
        ("5,3,0\n7,3,1\n", {"label": 3}, "`header: false`"),
        ("id,a,label\nx,1,0\nTotal,1,0\n", {"ignore": ["id"]}, "row 3: this is a row of totals"),
        ("a,label\n1,0\n", {"features": ["a", "label"]}, "includes the label"),
        ("a,label\n1,0\n", {"encoding": "utf-9"}, "unknown"),
        ("a,label\n1,0\n", {"delimiter": "tab"}, "one character"),
        ("a,label\n1,é\n", {"encoding": "ascii"}, "line 2: the text is not ascii"),
        (b"a,label\r1,cat\r2,\x81\x40\r", {}, "line 3: the text is not UTF-8.*`encoding`"),
        ("a,label\n", {}, "no rows of data"),
        ("", {}, "holds no table"),
        (b"PK\x03\x04sheet", {}, "not a text file"),
    ],
)
def test_bad_tables(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


def test_a_validation_table_follows_the_training_table(tmp_path, read, collated):
    other = tmp_path / "v.tsv"
    other.write_text("label\tgröße\tnote\ta\ncafé\t2,5\tok\t1\n", encoding="utf-8")
    x, y = collated(read(CLEAN, validation_path=other)[1])
    assert (x.tolist(), y.tolist()) == ([[1, 2.5]], [1])
    other.write_text(CLEAN + "1,2,bird\n", encoding="utf-8")
    with pytest.raises(InputError, match=r"v\.tsv, row 4.*'bird' is out of range"):
        read(CLEAN, validation_path=other)


@pytest.mark.parametrize("reader", ["pyarrow", "by row"])
@pytest.mark.parametrize(("delimiter", "mark"), [(",", "."), (";", ",")])
def test_both_readers_give_the_bits_of_float(tmp_path, read, monkeypatch, reader, delimiter, mark):
    random = np.random.default_rng(0)
    values = random.normal(size=20_000) * 10.0 ** random.integers(-40, 37, 20_000)
    cells = ["-0", "9007199254740993", "1.00000005960464477539062501", *map(repr, values.tolist())]
    lines = ["A title", "", "a|label", *(f"{cell}|{row % 2}" for row, cell in enumerate(cells))]
    content = "\r\n".join(lines).replace(".", mark).replace("|", delimiter)
    if reader == "pyarrow":
        monkeypatch.delattr(columns, "_read_by_row")
    else:
        content += "\r\n# A comment"
    train, _ = read(content)
    x, y = train.take_batch(np.arange(len(train)))
    assert x.numpy().tobytes() == np.float32([float(cell) for cell in cells]).tobytes()
    assert y.tolist() == [row % 2 for row in range(len(cells))]
    names = read_inputs(tmp_path / "t.csv", train.description).names
    assert names == list(range(4, len(lines) + 1))


def test_the_size_limit(read, monkeypatch):
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 10)
    with pytest.raises(InputError, match="over the limit"):
        read(CLEAN)
