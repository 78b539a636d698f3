import pytest

from cosodrt.errors import InputError
from cosodrt.evaluation.classes import read_classes

GROUPS = ["apple", "Goose, Iowa", "frog"]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "classes.csv").write_bytes(text.encode(encoding))
        return read_classes(tmp_path / "classes.csv", GROUPS)

    return read


@pytest.mark.parametrize(
    "text",
    [
        'group,class\napple,Fruit\n"Goose, Iowa",Animal\nfrog,Animal\n',
        '\ufeffapple,Fruit\r\n"Goose, Iowa",Animal\r\nfrog,Animal',
        "sep=;\nGruppe;Klasse\napple;Fruit\nGoose, Iowa;Animal\nfrog;Animal\n",
        "Animal\tGoose, Iowa\rFruit\tapple\rAnimal\tfrog\r",
        'Our set,,\n,,\n,Apple , Fruit\n\n, "goose,  Iowa",Animal\n,frog,animal.\n,tram,Vehicle\n',
        'No.,Super-class,Group name\n1,Fruit,apple\n2,Animal,"Goose, Iowa"\n3,Animal,frog\n4,Animal,frog\n',
    ],
    ids=["plain", "BOM, no header", "semicolons", "tabs, class first", "untidy", "more columns"],
)
def test_reads_what_spreadsheets_save(read, text):
    assert read(text) == {"Animal": ["Goose, Iowa", "frog"], "Fruit": ["apple"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("apple,Fruit\nfrog,\n", "no class.*\n  Goose, Iowa\n  frog"),
        ("apple,Fruit\napple,Tree\n", "row 2: 'apple' is in both 'Fruit' and 'Tree'"),
        ("apple,Fruit,12\n", "2 columns beside the groups"),
        ("tram,Vehicle\n", "names none of the groups"),
        ("", "names none of the groups"),
    ],
)
def test_nothing_is_guessed(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_answered_with_how_to_save(read, encoding):
    with pytest.raises(InputError, match="CSV UTF-8"):
        read("apple,Légume\n", encoding)
