import io
import json
import math
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch

import kit
from kit.evaluation.sources import source_of
from tests.tiny import tiny_model, tiny_tokenizer, token_ids

RELEASED = Path(__file__).parents[1] / "data" / "e1cd3f9" / "comparison.json"
DOCUMENTS = [token_ids(1, length, seed)[0] % 4 for seed, length in enumerate((40, 12, 30))]
WINDOW = 5


def window(model):
    return kit.edit_attention(model, mask_mod=lambda b, h, q, k: q - k < WINDOW)


def overflow(model):
    return kit.edit_attention(model, output_mod=lambda out, at: out * math.inf)


def reloaded(result, tmp_path):
    result.save(tmp_path / "result.json")
    json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)
    return kit.load_results(tmp_path / "result.json")


def png(figure):
    figure.savefig(buffer := io.BytesIO())
    return buffer.getvalue()


def assert_equal(left, right):
    pd.testing.assert_frame_equal(left, right, check_exact=True)


def test_a_comparison_comes_back_as_it_was(tmp_path):
    with pytest.warns(kit.KitWarning):  # of the copy, and of the overflow
        documents = [*DOCUMENTS, DOCUMENTS[0]]
        result = kit.compare_methods(tiny_model(), documents, ["yarn", window, overflow])
    loaded = reloaded(result, tmp_path)
    assert_equal(loaded.table, result.table)
    for tokens in ("all", "long", "far"):
        assert_equal(loaded.versus("yarn", tokens=tokens), result.versus("yarn", tokens=tokens))
    torch.testing.assert_close(loaded.losses, result.losses, equal_nan=True, atol=0, rtol=0)
    assert loaded.far.equal(result.far) and loaded.about == result.about
    assert loaded.conclusion == result.conclusion and png(loaded.plot()) == png(result.plot())


def test_answers_come_back_as_they_were(tmp_path):
    questions = pd.DataFrame(
        {
            "prompt": ["One", "Two, three"],
            "answer": ["007", ["a", "b"]],
            "day": pd.to_datetime(["2020-01-01", None]),
            "depth": [0.1, math.nan],
        }
    )
    methods = [window, overflow]
    result = kit.compare_answers(
        tiny_model(), tiny_tokenizer(), questions, methods, max_new_tokens=2
    )
    loaded = reloaded(result, tmp_path)
    assert_equal(loaded.answers, result.answers)
    assert_equal(loaded.table, result.table)
    assert_equal(loaded.table_by("depth"), result.table_by("depth"))
    assert_equal(loaded.versus("window", of="loss"), result.versus("window", of="loss"))
    assert loaded.table["loss"]["overflow"] == math.inf and loaded.about == result.about
    assert png(loaded.plot("length")) == png(result.plot("length"))


def test_a_file_of_version_1_gives_what_it_holds(tmp_path):
    saved = json.loads(RELEASED.read_text())
    first = kit.load_results(RELEASED)
    for result in (first, reloaded(first, tmp_path)):
        assert result.table.to_dict("index") == saved["table"]
        assert result.conclusion == saved["conclusion"] and result.losses == {}
        expected = result.table[["vs_recent", "vs_recent_low", "vs_recent_high"]].to_numpy()
        assert result.versus("recent text only").to_numpy() == pytest.approx(expected, rel=1e-5)
    curve = first.plot().axes[0].lines[0]
    assert curve.get_xydata()[1] == pytest.approx([48, math.log(448.46502685546875)])


def test_a_result_names_functions_by_their_source(tmp_path):
    model = tiny_model()
    kit.edit_attention(model, score_mod=lambda s, *_: s, output_mod=lambda out, at: out / 2)
    methods = {"a": window, "b": lambda model: kit.edit_attention(model, row_mod=lambda s, at: s)}
    about = reloaded(kit.compare_methods(model, DOCUMENTS[1], methods), tmp_path).about
    assert "<lambda>" not in str(about)
    (active,) = about["model"]["patches"]
    assert active["score_mod"] == "lambda s, *_: s"
    assert active["output_mod"] == "lambda out, at: out / 2"
    assert about["methods"]["a"][0]["mask_mod"].endswith("q - k < WINDOW\n# with WINDOW = 5")
    assert about["methods"]["b"][0]["row_mod"] == "lambda s, at: s"
    assert about["sources"]["a"].startswith("def window(model):")
    assert about["sources"]["b"].startswith("lambda model: kit.edit_attention(")


def test_the_source_of_other_callables():
    assert source_of(partial(lambda a, b: a, b=3)) == "lambda a, b: a\n# with b = 3"
    assert source_of(eval("lambda a, b: a")) == "lambda a, b: ..."
    assert source_of(torch.nn.ELU(2.0)).endswith("alpha = 2.0, inplace = False")
    bound = source_of(partial(kit.edit_attention, row_mod=lambda s, at: s))
    assert bound == "kit.patches.edit_attention.edit_attention\n\nlambda s, at: s"
    assert source_of(torch.tanh) == "tanh"


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda text: text[:500], "cut short"),
        (lambda text: "[]", "was not saved by"),
        (lambda text: text.replace('"version": 1', '"version": 9'), "Upgrade the kit"),
        (lambda text: text.replace('"recent"', '"other"'), "damaged"),
    ],
)
def test_any_other_file_is_named(edit, named, tmp_path):
    (tmp_path / "file").write_text(edit(RELEASED.read_text()))
    with pytest.raises(kit.KitError, match=named):
        kit.load_results(tmp_path / "file")
