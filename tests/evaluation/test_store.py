"""Nothing is measured twice, nothing is lost, and a stale figure is never reused."""

import itertools
import sqlite3
import threading
from contextlib import closing
from functools import partial

import pandas as pd
import pytest
import torch

import kit
from kit.evaluation.fingerprints import Fingerprints
from kit.evaluation.store import Entry, Measurement, Store, _encoded
from tests.evaluation.special_tokens import record_inputs
from tests.tiny import DEVICE, logits, tiny_model, tiny_tokenizer, token_ids

# Each has a length of its own, by which a pass shows what it reads. The baseline needs no pass.
DOCUMENTS = [token_ids(1, length, seed=length)[0] for length in (10, 13, 11, 12)]
QUESTIONS = [{"prompt": "x" * length, "answer": "y"} for length in (10, 13, 11, 12)]


def window(size):
    return lambda model: kit.edit_attention(model, mask_mod=lambda b, h, q, k: q - k < size)


def compare(model, store, documents=DOCUMENTS, methods=None):
    methods = {"window": window(4)} if methods is None else methods
    return kit.compare_methods(model, documents, methods, store=store)


def lengths_read(model, call):
    """The result of `call`, and the lengths of the texts that it ran the model on."""
    seen = record_inputs(model)
    result = call()
    return result, sorted(len(ids) for ids in seen if len(ids) > 3)


def interrupt_at(model, count):
    """Ctrl-C inside the model, during pass number `count` over a text."""
    passes = []

    def hook(_, args):
        if args[0].shape[1] > 3:
            passes.append(args)
        if len(passes) == count:
            raise KeyboardInterrupt

    return model.model.layers[1].mlp.register_forward_pre_hook(hook)


def assert_same(result, expected):
    pd.testing.assert_frame_equal(result.table, expected.table, check_exact=True)


def test_one_more_method_or_document_measures_only_that_and_one_check_for_each_row(tmp_path):
    model, store = tiny_model(), tmp_path / "new folder" / "store"
    compare(model, store, DOCUMENTS[1:])
    result, read = lengths_read(model, lambda: compare(model, store))
    assert read == [10, 10, 13, 13]
    assert_same(result, compare(model, None))

    methods = {"renamed": window(4), "another": window(5)}
    result, read = lengths_read(model, lambda: compare(model, store, methods=methods))
    assert read == [10, 11, 12, 13, 13, 13]
    assert result.about == compare(model, None, methods=methods).about


def test_a_longer_document_changes_only_the_methods_that_reach_for_it(tmp_path):
    model = tiny_model(max_position_embeddings=8)
    methods = ["rerope", ("yarn", 2), "linear"]
    call = partial(kit.compare_methods, model, methods=methods, recent=16, store=tmp_path / "store")
    call([DOCUMENTS[0], DOCUMENTS[2]])
    _, read = lengths_read(model, lambda: call([DOCUMENTS[0], DOCUMENTS[2], DOCUMENTS[1]]))
    assert read == [10] + [11] * 4 + [13] * 4


CALLS = {
    "documents": compare,
    "questions": lambda model, store: kit.compare_answers(
        model, tiny_tokenizer(), QUESTIONS, [window(4)], max_new_tokens=2, store=store
    ),
    "passkeys": lambda model, store: kit.passkey(
        model, tiny_tokenizer(), lengths=320, depths=[0, 1], trials=2, store=store
    ),
}


@pytest.mark.parametrize(("name", "checks"), [("documents", 2), ("questions", 2), ("passkeys", 1)])
def test_an_interrupt_with_a_store_resumes_and_with_none_gives_a_part(name, checks, tmp_path):
    model = tiny_model(max_position_embeddings=320)
    call = partial(CALLS[name], model)
    before = logits(model)
    with interrupt_at(model, 6), pytest.raises(KeyboardInterrupt):
        call(tmp_path / "store")
    result, read = lengths_read(model, lambda: call(tmp_path / "store"))
    assert len(read) == 8 - 5 + checks and not result.partial
    assert_same(result, call(None))

    with interrupt_at(model, 4):
        part = call(None)
    assert part.partial and "partial" in repr(part) and "partial" in part.plot().axes[0].get_title()
    assert kit.active_patches(model) == [] and logits(model).equal(before)
    if name == "documents":
        assert_same(part, compare(model, None, DOCUMENTS[:1]))
    elif name == "questions":
        assert part.answers["question"].tolist() == [0, 0]
    else:
        assert part.table["trials"].tolist() == [1, 1, 1]
    with interrupt_at(model, 1), pytest.raises(KeyboardInterrupt):
        call(None)


def one_weight(model):
    """The last token is in no document, and so no check of an item could show this."""
    model.model.embed_tokens.weight.data[-1, -1] += 1e-3


CHANGES = {
    "one weight": one_weight,
    "dtype": lambda model: model.double(),
    "patch": lambda model: kit.ablate_heads(model, [(0, 1)]),
    "scale": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.1),
    "attention": lambda model: model.set_attn_implementation("eager"),
    "tensor": lambda model: setattr(model.model.norm, "steering", torch.ones(2)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_means_measuring_again(change, tmp_path):
    model = tiny_model()
    compare(model, tmp_path / "store", methods=[])
    CHANGES[change](model)
    _, read = lengths_read(model, lambda: compare(model, tmp_path / "store", methods=[]))
    assert read == [10, 11, 12, 13]


ACTIVE = {
    "edit": window(6),
    "row_mod": partial(kit.edit_attention, row_mod=lambda scores, at: scores * 2),
    "kernels": partial(kit.use_kernels, backend="torch"),
    "dynamic": partial(kit.scale_rope, kind="dynamic", factor=2),
    "rerope": partial(kit.remap_positions, kind="rerope", window=4),
    "scheme": lambda model: kit.remap_positions(model, lambda q, k, at: (q / 2, k / 2), window=4),
    "kernels and edit": lambda model: (kit.use_kernels(model, backend="torch"), window(6)(model)),
    "ablation": partial(kit.ablate_heads, heads=[(0, 1)]),
    "int8": partial(kit.quantize, scheme="int8"),
    "lora": partial(kit.add_lora, rank=1),
}


@pytest.mark.parametrize("name", ACTIVE)
def test_a_store_serves_a_model_that_has_run_and_one_that_is_made_again(name, tmp_path):
    model, again = tiny_model(), tiny_model()
    for one in (model, again):
        torch.manual_seed(0)
        ACTIVE[name](one)
    call = partial(compare, store=tmp_path / "store", documents=DOCUMENTS[:2], methods=[])
    call(model)
    for one in (model, again):
        assert lengths_read(one, partial(call, one))[1] == [13]


CELL = """
import functools, re, torch
SIZE = 4
TABLE = torch.zeros(3)[::2][:1]
NAMES = {"a", "b", re.compile("c")}

class Rule:
    def __call__(self, x):
        return x + 1

@functools.cache
def helper(x):
    return Rule()(x) * SIZE

def make(captured):
    @torch.no_grad()
    def method(model, option=2):
        return [helper(captured), TABLE.shape, TABLE, NAMES, lambda: 10]
    return functools.partial(method, option=3)

method = make(7)
"""


def digest_of_cell(source):
    names = {"__name__": "__main__"}
    exec(source, names)
    return Fingerprints(tiny_model()).of_code(names["method"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SIZE = 4", "SIZE = 5"),
        ("zeros", "ones"),
        ('"c"', '"d"'),
        ("x + 1", "x - 1"),
        ("make(7)", "make(8)"),
        ("option=3", "option=4"),
        ("lambda: 10", "lambda: 11"),
    ],
)
def test_a_fingerprint_follows_code_and_captured_values(old, new):
    assert digest_of_cell(CELL.replace(old, new)) != digest_of_cell(CELL)


PACKAGE = """
import types, typing
package = types.ModuleType("mine")
package.settings = settings = types.ModuleType("mine.settings")
settings.size, settings.unused = 111, 222
"""


@pytest.mark.parametrize(
    "source",
    [
        "method = lambda: package.settings.size",
        "method = (lambda captured: lambda: captured.size)(settings)",
        "package.read = lambda given: given.size\nmethod = lambda: package.read(settings)",
        "view = types.MappingProxyType({'size': 111})\nmethod = lambda: view",
        "view = {'size': 111}.values()\nmethod = lambda: view",
        "class Options(dict): pass\nmethod = Options()\nmethod.size = 111",
        "class Rule(typing.NamedTuple):\n  def __call__(self): return 111\nmethod = Rule()",
    ],
)
def test_a_fingerprint_takes_what_is_used_from_modules_and_containers(source):
    cell = PACKAGE + source
    assert digest_of_cell(cell.replace("111", "112")) != digest_of_cell(cell)
    assert digest_of_cell(cell.replace("222", "223")) == digest_of_cell(cell)


def test_a_fingerprint_follows_the_code_of_a_layer_of_the_users():
    def digest_with(factor):
        class Layer(torch.nn.Module):
            def forward(self, x):
                return x * factor

        model.model.norm = Layer()
        return Fingerprints(model).of_model()

    model = tiny_model()
    assert digest_with(1) == digest_with(1) != digest_with(2)


def test_a_fingerprint_ignores_comments_other_globals_and_what_has_run():
    assert digest_of_cell(f"# moved\nshape = 1\n{CELL}\nmethod(None)") == digest_of_cell(CELL)


def from_the_environment(model, input_ids):
    import os

    return window(int(os.environ["WINDOW"]))(model)


def test_a_change_that_no_fingerprint_sees_is_caught_in_every_series(tmp_path, monkeypatch):
    model = tiny_model()
    call = partial(compare, model, methods=[from_the_environment])
    monkeypatch.setenv("WINDOW", "3")
    call(tmp_path / "store", [DOCUMENTS[0], DOCUMENTS[2]])
    monkeypatch.setenv("WINDOW", "5")
    call(tmp_path / "store", DOCUMENTS[1:2])  # which has no stored item to check
    with pytest.warns(kit.KitWarning, match="'from_the_environment' do not come out the same"):
        assert_same(call(tmp_path / "store"), call(None))
    assert lengths_read(model, lambda: call(tmp_path / "store"))[1] == [13, 13]


SIZES = torch.tensor([2, 5, 5, 5], device=DEVICE)


@pytest.mark.parametrize(
    "edit",
    [
        {"mask_mod": lambda b, h, q, k: q - k < SIZES[b]},
        {"output_mod": lambda out, at: out / SIZES[at.batch]},
    ],
)
def test_an_edit_that_reads_batch_is_measured_again_when_documents_move(edit, tmp_path):
    call = partial(compare, tiny_model(), methods={"edit": partial(kit.edit_attention, **edit)})
    call(tmp_path / "store")
    moved = [DOCUMENTS[index] for index in (2, 1, 0, 3)]
    assert_same(call(tmp_path / "store", moved), call(None, moved))


def entries(keys, size=300):
    return {f"{key:064}": Entry("a", Measurement(torch.full([size], key + 0.5))) for key in keys}


@pytest.mark.parametrize("size", [40, 2000])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.999])
def test_a_file_that_was_cut_short_keeps_what_is_left_of_it(share, size, tmp_path, recwarn):
    path = tmp_path / "store"
    written = entries(range(100), size)
    store = Store(path)
    store.add(written)
    data = path.read_bytes()
    path.write_bytes(data[: int(share * len(data))])
    found = Store(path).find(written)
    assert len(found) >= 100 * share - 20
    assert all(one.measurement.agrees_with(written[key].measurement) for key, one in found.items())
    store.add(written)
    assert len(Store(path).find(written)) == 100


def test_a_full_disk_loses_neither_the_store_nor_the_run(tmp_path, monkeypatch):
    model, store = tiny_model(), tmp_path / "store"
    compare(model, store, DOCUMENTS[:2])
    connect = sqlite3.connect

    def with_no_room(*args, **options):
        database = connect(*args, **options)
        database.execute("PRAGMA max_page_count = 1")  # which SQLite raises to the present size
        return database

    more = [*DOCUMENTS, *token_ids(8, 9)]
    with monkeypatch.context() as patched, pytest.warns(kit.KitWarning, match="disk is full"):
        patched.setattr(sqlite3, "connect", with_no_room)
        result = compare(model, store, more)
    assert_same(result, compare(model, None, more))
    assert lengths_read(model, lambda: compare(model, store, DOCUMENTS[:2]))[1] == [13, 13]


def test_an_interrupt_during_a_write_stops_the_call_and_loses_nothing(tmp_path, monkeypatch):
    model, calls = tiny_model(), itertools.count()

    def encode(measurement):
        if next(calls) == 3:  # the first row's, on the second document
            raise KeyboardInterrupt
        return _encoded(measurement)

    monkeypatch.setattr("kit.evaluation.store._encoded", encode)
    with pytest.raises(KeyboardInterrupt):
        compare(model, tmp_path / "store")
    with closing(sqlite3.connect(tmp_path / "store")) as database:
        assert database.execute("SELECT count(*) FROM measurements").fetchone() == (4,)


def test_a_store_is_not_taken_for_the_file_of_a_result(tmp_path):
    path = tmp_path / "store"
    result = compare(tiny_model(), path, DOCUMENTS[:1])
    before = path.read_bytes()
    for use in (result.save, kit.load_results):
        with pytest.raises(kit.KitError, match="is a store"):
            use(path)
    assert path.read_bytes() == before


def test_writers_that_start_together_lose_nothing(tmp_path):
    def write(keys):
        store = Store(tmp_path / "store")
        for key in keys:
            store.add(entries([key]))

    writers = [threading.Thread(target=write, args=[range(n, 30, 3)]) for n in range(3)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(Store(tmp_path / "store").find(entries(range(30)))) == 30


def test_another_file_is_refused_and_left_as_it_is(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with closing(sqlite3.connect(tmp_path / "other")) as database:
        database.execute("CREATE TABLE measurements (x)")
    for path in list(tmp_path.iterdir()):
        before = path.read_bytes()
        with pytest.raises(kit.KitError, match="is not a store"):
            compare(tiny_model(), path)
        assert path.read_bytes() == before
    for path in (tmp_path, tmp_path / "notes" / "store", True):
        with pytest.raises(kit.KitError, match="store"):
            compare(tiny_model(), path)
