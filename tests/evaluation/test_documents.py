import itertools
import json
import shutil

import pandas as pd
import pytest
import torch

import kit
from kit import workbench
from kit.evaluation.data_file import read_file
from kit.evaluation.tables import read_table
from tests.evaluation.special_tokens import BOS, framing_tokenizer
from tests.tiny import tiny_model, tiny_tokenizer

TEXTS = [
    "First line.\nSecond line, with 你好.\n",
    "Another text\u2028that is longer than the first of the two.\n",
]
TOKENIZER = tiny_tokenizer()


def read(source, **options):
    return [TOKENIZER.decode(ids) for ids in kit.documents(source, TOKENIZER, **options)]


def as_jsonl(texts, field="text"):
    return "".join(json.dumps({"id": 1, field: text}, ensure_ascii=False) + "\n" for text in texts)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_and_folders_as_people_save_them(tmp_path, encoding, newline):
    (tmp_path / "sub").mkdir()
    (tmp_path / ".ipynb_checkpoints").mkdir()
    contents = {
        "a.TXT": TEXTS[0],
        "sub/b.jsonl": f"\n{as_jsonl(TEXTS[:1])} \n\n{as_jsonl(TEXTS[1:])}\n",
        ".ipynb_checkpoints/a.txt": "old",
    }
    for name, content in contents.items():
        (tmp_path / name).write_text(content, encoding=encoding, newline=newline)
    assert read(tmp_path / "a.TXT") == TEXTS[:1] and read(tmp_path / "sub/b.jsonl") == TEXTS
    assert read(tmp_path) == read([TEXTS[0], tmp_path / "sub"]) == [TEXTS[0], *TEXTS]


def test_strings_records_and_tables(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(as_jsonl(TEXTS, "body"), encoding="utf-8")
    records = [{"body": text} for text in TEXTS]
    for source in (TEXTS, iter(records), {"body": TEXTS}, pd.DataFrame(records), path):
        assert read(source, field="body") == TEXTS
    assert read("\ufeffone\r\ntwo") == ["one\ntwo"]


@pytest.mark.parametrize(
    "name",
    [
        *("a.json", "a.jsonl", "a.jl", "a.JSONLINES", "a.csv", "a.tsv", "a.parquet"),
        *("a.json.bz2", "a.jsonl.gz", "a.JSONLINES.zip", "a.csv.zip", "a.csv.gz", "a.tsv.xz"),
    ],
)
def test_tables_as_pandas_writes_them(tmp_path, name):
    texts = [*TEXTS, "NA", "007", 'a "b", c\td']
    table = pd.DataFrame({"id": range(5), "text": texts})
    path = tmp_path / name
    match path.suffixes[0]:
        case ".parquet":
            table.to_parquet(path)
        case ".csv":
            table.to_csv(path, encoding="utf-8-sig", index=False)
        case ".tsv":
            table.to_csv(path, sep="\t", encoding="utf-8-sig", index=False)
        case ".json":
            table.to_json(path, orient="records", indent=2)
        case _:
            table.to_json(path, orient="records", lines=True)
    assert read(path) == read(tmp_path) == texts
    (tmp_path / "config.json").write_text("{}")
    with pytest.warns(kit.KitWarning, match="config.json"):
        assert read(tmp_path) == texts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "\ufeffid;text\r\n1;One, two.\r\n2;007\r\n"),
        ("a.csv", 'ID, Text \n1,"One, two."\n2,007'),
        ("a.csv", '\n;;\n"id";"text";\n1;"One, two.";\n;;\n\n2;007;\n;;\n'),
        ("a.csv", 'text\r"One, two."\r""\r007\r'),
        ("a.csv", 'id, text\n1, "One, two."\n2, 007'),
        ("a.csv", 'text,note\n"One, two."\n007,x\n'),
        ("a.tsv", '"id"\t"text"\n"1"\t"One, two."\n"2"\t"007"\n'),
        ("a.tsv", 'text\tnote\nOne, two.\t5" of rain\n007\tHe wrote "no"\n'),
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read(tmp_path / name) == ["One, two.", "007"]


def test_a_table_holds_what_was_typed(tmp_path):
    book = "word " * 50_000
    path = tmp_path / "a.csv"
    path.write_text(f"prompt;answer\n{book};007\nNA;1,50\n")
    table = read_table(read_file(path))
    assert table.to_dict("list") == {"prompt": [book, "NA"], "answer": ["007", "1,50"]}


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_is_read_as_the_file_in_it(tmp_path, kind):
    folder = tmp_path / "corpus"
    folder.mkdir()

    def archive():
        return tmp_path / shutil.make_archive(tmp_path / "notes.txt", kind, folder)

    (folder / "a.jsonl").write_text(as_jsonl(TEXTS), encoding="utf-8")
    (folder / "._a.jsonl").write_bytes(b"\0")
    assert read(archive()) == TEXTS
    (folder / "a.jsonl").rename(folder / "a")
    with pytest.raises(kit.KitError, match=r"archive of .*no format"):
        read(archive())
    (folder / "b.txt").write_text("b")
    with pytest.raises(kit.KitError, match="archive of 2 files"):
        read(archive())


def test_the_name_of_a_file_is_not_measured_as_a_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus").mkdir()
    (tmp_path / "a.json").write_text('["a.json"]')
    for source in ("a.json", "corpus", ["One", "./corpus"]):
        with pytest.raises(kit.KitError, match=r"pathlib\.Path"):
            read(source)
    assert read(tmp_path / "a.json") == read({"text": "a.json"}) == ["a.json"]
    assert read(["One", "corpus"]) == ["One", "corpus"]


def test_datasets():
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"text": TEXTS})
    assert read(data) == read(data["text"]) == read(data.to_iterable_dataset()) == TEXTS
    with pytest.raises(kit.KitError, match=r"'train'.*splits"):
        read(datasets.DatasetDict(train=data))


def test_length_cuts_texts_and_counts_the_short_ones():
    with pytest.warns(kit.KitWarning, match="2 of 3 texts that are shorter than 45 tokens"):
        assert read([*TEXTS, ""], length=45) == [TEXTS[1].encode()[:45].decode()]
    with pytest.raises(kit.KitError, match="2 of 2 texts are shorter than 100 tokens"):
        read(TEXTS, length=100)


def test_special_tokens_open_every_piece_and_end_only_a_whole_text():
    tokenizer = framing_tokenizer()
    cases = {
        (None, False): ["<s>abcdefg</s>"],
        (4, False): ["<s>abc"],
        (4, True): ["<s>abc", "<s>def"],
    }
    for (length, split), expected in cases.items():
        found = kit.documents("abcdefg", tokenizer, length=length, split=split)
        assert [tokenizer.decode(ids) for ids in found] == expected and found[0][0] == BOS


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.jsonl", b'{"text": "a"}\r\n\r\n{"text": ', "a.jsonl, line 3 is not JSON"),
        ("a.jsonl", b'\n{"body": "a"}', "line 2 has no 'text'. It has 'body'"),
        ("a.jsonl", b'{"text": null}', "line 1 must be a string"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1 has half of a surrogate pair"),
        ("a.json", b'[{"text": "a"}, 3]', r"a.json\[1\] must be"),
        ("a.jsonl.gz", b"no gzip", "Cannot read"),
        ("a.pdf", b"%PDF", "is a .pdf file"),
        ("a.csv", b"id,text\n1,one, two", "Cannot read"),
        ("a.jsonl", b"\n", "no text in"),
        ("a.txt", "a\ncafé".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.txt", b" \n", "1 of 1 texts are empty"),
        ("a.txt", "a".encode("utf-16-le"), "not UTF-8"),
        ("a.7z", b"7z", "archive"),
        ("a.csv", b"id;body\n1;a", "has no 'text'. It has 'id', 'body'"),
        ("a.csv", b"Text,TEXT\na,b", "2 columns named 'text'"),
        ("a.csv", b"id,text\n1,a\nTotal", "row 2 must be a string"),
        ("a.csv", b"My texts\nid;text\n1;a", "title"),
        ("a.csv", b"Texts,2024\nid,text\n1,a", "title"),
        ("a.csv", b"Text,\nid,text\n1,a", "title"),
        ("a.csv", b'id,text\n1,"Yes" was the reply.', "line 2 .* quotation"),
        ("a.tsv", b'id\ttext\n1\t"Stop\n2\tRain', "line 2 .* quotation"),
        ("a.tsv", b'id\ttext\n1\t"Stop\n2\tRain\n3\tnow"', "line 2 .* quotation"),
        ("a.tsv", b'id\ttext\n1\ta\n2\t"Stop."', "line 3 .* quotation"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, named):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(kit.KitError, match=named):
        read(tmp_path / name)


def test_bad_sources_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr("kit.evaluation.text_files.MOST_TEXTS", 10)
    sources = {
        "Cannot read": tmp_path / "absent",
        "no text file": tmp_path,
        r"source\[1\]": ["a", 3],
        "bytes": b"a",
        "more than 10 texts": itertools.repeat("a"),
    }
    for named, source in sources.items():
        with pytest.raises(kit.KitError, match=named):
            read(source)
    (tmp_path / "a.txt").write_text("a")
    (tmp_path / "b.png").write_bytes(b"\x89")
    with pytest.warns(kit.KitWarning, match=r"1 of the 2 files .* b\.png"):
        assert read(tmp_path) == ["a"]


def test_every_probe_takes_the_result():
    model = tiny_model()
    found = kit.documents(TEXTS, TOKENIZER)
    alone = [kit.loss_by_position(model, ids)[0] for ids in found]
    mean = torch.cat(alone).mean()
    size = len(found[0])

    assert kit.perplexity(model, found) == pytest.approx(mean.exp().item(), rel=1e-4)
    torch.testing.assert_close(kit.loss_by_position(model, found)[0, : size - 1], alone[0])
    weights = kit.trace(model, found).weights(1, 0)
    torch.testing.assert_close(weights[:size, :size], kit.trace(model, found[0]).weights(1, 0))
    comparison = kit.compare_methods(model, found, [])
    torch.testing.assert_close(comparison.losses["unchanged"][1], alone[1].cpu())
    assert len(kit.find_outliers(model, found).table) == 14
    trial = workbench.trial(model, found, backend="torch")
    assert trial.loss_before == pytest.approx(mean.item(), rel=1e-4)
