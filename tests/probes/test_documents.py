import itertools
import json
import sys

import pandas as pd
import pytest
import torch

import kit
from kit import workbench
from tests.probes.special_tokens import BOS, framing_tokenizer
from tests.tiny import tiny_model, tiny_tokenizer

TEXTS = ["First line.\nSecond line, with 你好.\n", "Another text\u2028that is longer than the first of the two.\n"]
TOKENIZER = tiny_tokenizer()


def read(source, **options):
    return [TOKENIZER.decode(ids) for ids in kit.documents(source, TOKENIZER, **options)]


def as_jsonl(texts, field="text"):
    return "".join(json.dumps({"id": 1, field: text}, ensure_ascii=False) + "\n" for text in texts)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_and_folders_as_people_save_them(tmp_path, encoding, newline):
    (tmp_path / "sub").mkdir(), (tmp_path / ".ipynb_checkpoints").mkdir()
    contents = {"a.TXT": TEXTS[0], "sub/b.jsonl": f"\n{as_jsonl(TEXTS[:1])} \n\n{as_jsonl(TEXTS[1:])}\n"}
    for name, content in (contents | {".ipynb_checkpoints/a.txt": "old"}).items():
        (tmp_path / name).write_text(content, encoding=encoding, newline=newline)
    assert read(tmp_path / "a.TXT") == TEXTS[:1] and read(tmp_path / "sub/b.jsonl") == TEXTS
    assert read(tmp_path) == read([TEXTS[0], tmp_path / "sub"]) == [TEXTS[0], *TEXTS]


def test_strings_records_and_tables(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(as_jsonl(TEXTS, "body"), encoding="utf-8")
    records = [{"body": text} for text in TEXTS]
    for source in (TEXTS, iter(records), {"body": TEXTS}, pd.DataFrame(records), path):
        assert read(source, field="body") == TEXTS
    with pytest.warns(kit.KitWarning, match="pathlib.Path"):
        assert read(str(path)) == [str(path)]
    assert read("\ufeffone\r\ntwo") == ["one\ntwo"]


@pytest.mark.parametrize("compression", ["", ".gz", ".bz2", ".xz", ".zip"])
@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".jl", ".JSONLINES", ".csv", ".tsv", ".parquet"])
def test_tables_as_pandas_writes_them(tmp_path, suffix, compression):
    texts = [*TEXTS, "NA", "007", 'a "b", c\td']
    table, path = pd.DataFrame({"id": range(5), "text": texts}), tmp_path / f"a{suffix}{compression}"
    if suffix == ".parquet":
        table.to_parquet(path := tmp_path / "a.parquet")
    elif suffix in (".csv", ".tsv"):
        table.to_csv(path, sep="," if suffix == ".csv" else "\t", encoding="utf-8-sig", index=False)
    else:
        table.to_json(path, orient="records", lines=suffix != ".json", indent=2 * (suffix == ".json"))
    assert read(path) == read(tmp_path) == texts
    (tmp_path / "config.json").write_text("{}")
    with pytest.warns(kit.KitWarning, match="config.json"):
        assert read(tmp_path) == texts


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
    cases = {(None, False): ["<s>abcdefg</s>"], (4, False): ["<s>abc"], (4, True): ["<s>abc", "<s>def"]}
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
        ("a.csv", b"id;text\n1;a", "has no 'text'. It has 'id;text'"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, named):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(kit.KitError, match=named):
        read(tmp_path / name)


def test_bad_sources_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["kit.probes.text_files"], "MOST_TEXTS", 10)
    sources = {"Cannot read": tmp_path / "absent", "no text file": tmp_path, r"source\[1\]": ["a", 3], "bytes": b"a"}
    for named, source in (sources | {"more than 10 texts": itertools.repeat("a")}).items():
        with pytest.raises(kit.KitError, match=named):
            read(source)
    (tmp_path / "a.txt").write_text("a"), (tmp_path / "b.png").write_bytes(b"\x89")
    with pytest.warns(kit.KitWarning, match=r"1 of the 2 files .* b\.png"):
        assert read(tmp_path) == ["a"]


def test_every_probe_takes_the_result():
    model, found = tiny_model(), kit.documents(TEXTS, TOKENIZER)
    alone = [kit.loss_by_position(model, ids)[0] for ids in found]
    assert kit.perplexity(model, found) == pytest.approx(torch.cat(alone).mean().exp().item(), rel=1e-4)
    size = len(found[0])
    torch.testing.assert_close(kit.loss_by_position(model, found)[0, : size - 1], alone[0])
    torch.testing.assert_close(
        kit.trace(model, found).weights(1, 0)[:size, :size], kit.trace(model, found[0]).weights(1, 0)
    )
    torch.testing.assert_close(kit.compare_rope(model, found, []).losses["unscaled"][1], alone[1].cpu())
    assert len(kit.find_outliers(model, found).table) == 14
    assert workbench.trial(model, found, backend="torch").loss_before == pytest.approx(
        torch.cat(alone).mean().item(), rel=1e-4
    )
