import pytest

from dpar import InputError
from dpar.train.config import document, load_config

TEXT = "# Größe\nname: café\noptimizer:\n  lr: 1e-3\n  betas: [0.9, 0.95]\n  fused: false\n"
TREE = {"name": "café", "optimizer": {"lr": 0.001, "betas": [0.9, 0.95], "fused": False}}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "run.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return document.read_document(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        TEXT.encode("utf-32"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", "\r\n", 2),
        TEXT.replace("\n", "  \n"),
        TEXT.replace("1e-3", "1E-3  # tuned").replace("false", "FALSE"),
        TEXT.rstrip(),
        TEXT.replace("# Größe", "---") + "---\n\n",
        TEXT.replace(": ", ":\t"),
        TEXT.replace("\n", "\t\n"),
        TEXT.replace("1e-3", "1e-3\t# tuned").replace("# Größe", "\t# Größe"),
    ],
    ids=range(15),
)
def test_files_as_editors_save_them(read, content):
    root = read(content)
    assert root.plain() == TREE
    assert root.value["optimizer"].value["betas"].place.line == 5


def test_scalars(read):
    expected = {
        "1e-3": 0.001,
        "-1.E+2": -100.0,
        ".5": 0.5,
        "10_000": 10000,
        "010": 10,
        "0x1f": 31,
        "-.inf": float("-inf"),
        "'1e-3'": "1e-3",
        "!!str 5": "5",
        "no": "no",
        "12:30": "12:30",
        "2030-01-01": "2030-01-01",
        "1_2": "1_2",
        ".5e3": 500.0,
        "a\tb": "a\tb",
        "True": True,
        "~": None,
        "a\xa0b": "a\xa0b",
    }
    values = read("a:\n  b:\n" + "".join(f"  - {text}\n" for text in expected)).plain()["a"]["b"]
    assert [(type(v), v) for v in values] == [(type(v), v) for v in expected.values()]


@pytest.mark.parametrize("word", ["→ ✓", "Ã©", "学习率", "™©®§¶" * 9])
def test_utf_8_is_never_taken_for_another_encoding(read, word):
    assert read(f"# {word}\nname: x{word}\n").plain() == {"name": f"x{word}"}


def test_an_anchor_may_be_defined_again(read, recwarn):
    assert read("a: [&n 1, *n, &n 2, *n]").plain() == {"a": [1, 1, 2, 2]}
    assert not recwarn


def test_written_yaml_is_also_safe_for_a_reader_of_version_1_1():
    text = document.to_yaml({"lr": 1e-5, "country": "no", "code": "1e-3"})
    assert text == "lr: 1.0e-05\ncountry: 'no'\ncode: \"1e-3\"\n"


def test_anchors_and_merge_keys(read):
    root = read("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc:\n  x: 3\n  <<: [*a, *b]\nd: *a\n")
    assert root.plain()["c"] == {"x": 3, "y": 1, "z": 2}
    assert root.plain()["d"] == {"x": 1, "y": 1}
    assert root.value["c"].value["z"].place.line == 2


def bomb(first):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "\n".join([f"a0: &a0 {first}", *levels])


MISTAKES = {
    "line 3: the key 'x' appears twice, here and on line 2": "a:\n  x: 1\n  'x': 2",
    "line 3: the key 'y' appears twice": "<<: {x: 1}\ny: 1\ny: 2",
    "line 3: .*Check the indentation": "a:\n    b: 1\n  c: 2",
    "line 1: invalid YAML": 'a: "\\UFFFFFFFF"',
    "line 1: .*half of a character": 'a: "\\ud83d"',
    "invalid YAML: .*block scalar": "a: |\n \n   b",
    "line 2: .*spaces, not tabs": "a:\n\tb: 1",
    "line 1: .*code fence": "```yaml\na: 1\n```",
    "line 1: .*single quotes": 'a: "C:\\Users\\me"',
    "line 2: .*starts on line 1": "a: [1, 2\nb: 3",
    "line 2: replace the no-break space": "a: 1\nb:\xa02\nc: 3",
    "line 1: replace the no-break space": "a:\xa01\nb: 2",
    r"line 2: .*U\+00A0": "a:\n\xa0\xa0b: 1",
    "line 1: replace the left double quotation mark": "a: \u201cmlp\u201d",
    "line 1: 001 stands alone after a comma": "a: {lr: 0,001}",
    "line 2: this is not UTF-8": "a: 1\nb: é".encode("cp1252"),
    r"line 2: the character U\+0001": "a: 1\nb: \x01",
    "line 2: a second YAML document": "a: 1\n---\nb: 2",
    "tags are not supported": "a: !!python/object/apply:os.getcwd []",
    "needs a complete anchor": "a: *b",
    "an alias needs a complete": "a: &a [*a]",
    "a key must be a name": "a: {{b}}",
    "'<<' takes a mapping": "<<: 3",
    "at most 1,048,576 bytes": "#" * (document.MAX_BYTES + 1),
    "at most 1,000 characters": f"? {'k' * 1001}\n: 1",
    "line 1: .*32 levels": "[" * 100_000,
    "line 33: .*32 levels": "a0: &a0 x\n"
    + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99)),
    "line 7: .*aliases expanded": bomb("x"),
    "line 3: .*aliases expanded": bomb("x" * 100_000),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(read, message):
    with pytest.raises(InputError, match=message):
        read(MISTAKES[message])


def test_a_long_list_is_within_the_limits(read):
    assert read(f"weight: {list(range(2000))}").plain() == {"weight": list(range(2000))}


def test_files_that_are_no_config(tmp_path):
    path = tmp_path / "run.yaml"
    with pytest.raises(InputError, match=r"run\.yaml: cannot read the config: No such file"):
        load_config(path)
    with pytest.raises(InputError, match="Is a directory"):
        load_config(tmp_path)
    for content, message in [("# nothing", "is empty"), ("- 1", "has none")]:
        path.write_text(content)
        with pytest.raises(InputError, match=message):
            load_config(path)
