import copy
import io
import itertools
import json
import math

import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure

import kit
from kit.evaluation.answer_comparison import OWN_COLUMNS, answer_comparison
from kit.evaluation.intervals import accuracy_interval, difference_interval
from kit.evaluation.questions import read_questions
from tests.evaluation.special_tokens import framing_tokenizer, record_inputs
from tests.tiny import DEVICE, logits, tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
QUESTIONS = [
    {"prompt": "The code of the door is", "answer": " 007", "kind": "code"},
    {"prompt": "Name a bird:\n", "answer": ["heron", "owl"], "kind": "$\\bird$"},
]


def ids_of(text):
    return torch.tensor([TOKENIZER(text)["input_ids"]], device=DEVICE)


def compare(model, questions=QUESTIONS, methods=(), **options):
    return kit.compare_answers(
        model, TOKENIZER, questions, methods, **{"max_new_tokens": 3} | options
    )


def loss_in_whole_passes(model, prompt, answer):
    """Each token's loss comes from a pass with no cache over the text before it."""
    total = 0.0
    for index, token in enumerate(ids_of(answer)[0]):
        scores = logits(model, ids_of(prompt + answer[:index]))[0, -1]
        total -= scores.log_softmax(dim=-1)[token].item()
    return total


def assert_as_transformers_gives(model, row):
    ids = ids_of(row.prompt)
    out = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=3)
    assert row.generated == TOKENIZER.decode(out[0, ids.shape[1] :], skip_special_tokens=True)
    answers = [row.answer] if isinstance(row.answer, str) else row.answer
    expected = min(loss_in_whole_passes(model, row.prompt, answer) for answer in answers)
    assert row.loss == pytest.approx(expected, abs=1e-3)


def window(model):
    return kit.edit_attention(model, mask_mod=lambda b, h, q, k: q - k < 5)


METHODS = {
    "window": window,
    "sinks": lambda model: kit.remap_positions(model, "sinks", window=6),
    "rerope": lambda model: kit.remap_positions(model, "rerope"),
    "longrope": lambda model: kit.scale_rope(model, "longrope", factor=4, long_factor=[3] * 8),
}


@pytest.mark.parametrize("label", METHODS)
def test_replies_and_losses_are_those_of_the_patched_model(label):
    model = tiny_model()
    long = {"prompt": "More than a cache of sinks holds. " * 3, "answer": " yes"}
    # The second passes the trained length within its answer.
    questions = [QUESTIONS[0], {"prompt": "Name a bird:  ", "answer": ["heron", "stork"]}, long]
    answers = compare(model, questions, {label: METHODS[label]}).answers
    assert kit.active_patches(model) == []
    with METHODS[label](model):
        for row in answers[answers["method"] == label].itertuples():
            assert_as_transformers_gives(model, row)


@pytest.mark.parametrize("family", ["gpt2", "mistral", "qwen3_next", "tuned prompt"])
def test_every_kind_of_cache(family):
    if family == "tuned prompt":
        model = kit.add_prompt(tiny_model(), length=2).eval()
    else:
        model = tiny_model(family, max_position_embeddings=64)
    for row in compare(model).answers.itertuples():
        assert_as_transformers_gives(model, row)


def test_a_prompt_is_read_once_and_a_penalty_is_no_part_of_the_loss():
    model = tiny_model()
    model.generation_config.repetition_penalty = 5.0
    seen = record_inputs(model)
    (row,) = compare(model, QUESTIONS[:1]).answers.itertuples()
    assert [len(ids) for ids in seen if len(ids) > 3] == [len(row.prompt)]
    assert_as_transformers_gives(model, row)


def test_an_answer_counts_with_or_without_a_space_before_it():
    model = tiny_model()
    space, seven = ids_of(" 7")[0]

    def writes_a_space_and_seven(module, args, kwargs, output):
        output.logits[0, -1, seven if kwargs["input_ids"][0, -1] == space else space] = 50

    model.register_forward_hook(writes_a_space_and_seven, with_kwargs=True)
    (row,) = compare(model, [{"prompt": "It is", "answer": "7"}]).answers.itertuples()
    assert row.correct and row.loss == pytest.approx(0, abs=1e-6)


def test_an_eviction_recipe_sees_only_the_prompt_and_equals_a_smaller_cache():
    model = tiny_model()
    seen = []

    def evicting(model, input_ids):
        seen.append(TOKENIZER.decode(input_ids))
        length = len(input_ids)
        gone_at = torch.full((2, 2, length + 1), torch.iinfo(torch.long).max)
        gone_at[..., 2:9] = length

        def is_kept(batch, head, q_idx, kv_idx, layer):
            key = kv_idx.clamp(max=length)
            return q_idx < gone_at[layer].to(q_idx.device)[head // 2, key]

        return kit.edit_attention(model, mask_mod=is_kept)

    prompt, answer = QUESTIONS[0]["prompt"], QUESTIONS[0]["answer"]
    loss = compare(model, QUESTIONS[:1], [evicting]).table["loss"]["evicting"]
    assert seen == [prompt]

    with torch.no_grad():
        read = model(ids_of(prompt))
    cache = copy.deepcopy(read.past_key_values)
    kept = [0, 1, *range(9, len(prompt))]
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
    positions = len(prompt) + torch.arange(len(answer) - 1, device=DEVICE)[None]
    later = logits(model, ids_of(answer[:-1]), past_key_values=cache, position_ids=positions)
    scores = torch.cat([read.logits[0, -1:], later[0]])
    expected = torch.nn.functional.cross_entropy(scores, ids_of(answer)[0], reduction="sum")
    assert loss == pytest.approx(expected.item(), abs=1e-3)


def test_what_counts_as_right():
    model = tiny_model()
    reply = compare(model, QUESTIONS[:1], max_new_tokens=8).answers["generated"][0].strip()
    answers = [reply[1:3], "never", ["no", reply]]
    questions = [{"prompt": QUESTIONS[0]["prompt"], "answer": answer} for answer in answers]
    result = compare(model, questions, max_new_tokens=8)
    assert result.answers["correct"].tolist() == [True, False, True]
    assert result.table["accuracy"]["unchanged"] == pytest.approx(2 / 3)
    scored = compare(model, questions, score=lambda _, answer: 0.5 * isinstance(answer, list))
    assert scored.answers["correct"].tolist() == [0, 0, 0.5]
    with pytest.raises(kit.KitError, match="score of row 0"):
        compare(model, questions, score=lambda generated, answer: None)


def test_a_chat_prompt_goes_through_the_template():
    model, tokenizer = tiny_model(max_position_embeddings=64), framing_tokenizer()
    result = kit.compare_answers(model, tokenizer, QUESTIONS[:1], chat=True, max_new_tokens=3)
    plain = kit.generate(model, tokenizer, QUESTIONS[0]["prompt"], chat=True, max_new_tokens=3)
    (row,) = result.answers.itertuples()
    assert (row.generated, row.length) == (plain.text, len(plain.prompt_ids))


def test_a_prompt_past_a_hard_limit_is_refused_by_its_row_before_anything_runs():
    model = tiny_model("gpt2")
    seen = record_inputs(model)
    fits, too_long = ({"prompt": "x" * length, "answer": "ab"} for length in (15, 16))
    with pytest.raises(kit.KitError, match=r"row 1 .* only 16"):
        compare(model, [fits, too_long])
    assert seen == []
    assert math.isfinite(compare(model, [fits]).table["loss"].item())


def test_a_copy_of_a_question_counts_once():
    model = tiny_model()
    once = compare(model, QUESTIONS, [window])
    with pytest.warns(kit.KitWarning, match="Question 2 is a copy of question 0"):
        twice = compare(model, [*QUESTIONS, QUESTIONS[0]], [window])
    assert len(twice.answers) == 6 and twice.table.equals(once.table)
    assert twice.versus("window").equals(once.versus("window"))


@pytest.mark.parametrize("count", [1, 3, 8, 20])
def test_the_paired_interval_covers_the_truth_with_few_questions(count):
    """Summed exactly over every number of wins and defeats."""
    outcomes = [(w, d) for w in range(count + 1) for d in range(count + 1 - w)]
    intervals = [
        difference_interval(pd.Series([1] * w + [-1] * d + [0] * (count - w - d)), 1)
        for w, d in outcomes
    ]
    assert all(low <= estimate <= high and low < high for estimate, low, high in intervals)
    for win, defeat in itertools.product([0, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9], repeat=2):
        tie = 1 - win - defeat
        chances = [
            math.comb(count, w)
            * math.comb(count - w, d)
            * win**w
            * defeat**d
            * tie ** (count - w - d)
            for (w, d), (_, low, high) in zip(outcomes, intervals, strict=True)
            if low <= win - defeat <= high
        ]
        assert tie < 0 or sum(chances) > 0.94


def test_the_interval_of_an_accuracy_is_wilsons():
    nine_of_ten = accuracy_interval(pd.Series([True] * 9 + [False]), 0, 1)
    assert nine_of_ten == pytest.approx((0.9, 0.5958, 0.9821), abs=1e-4)


def test_versus_pairs_by_question():
    result = compare(tiny_model(), QUESTIONS, [window])
    losses = result.answers.set_index(["method", "question"])["loss"]
    differences = losses["window"] - losses["unchanged"]
    margin = 12.7062 * differences.sem()
    expected = [differences.mean() + shift for shift in (0, -margin, margin)]
    got = result.versus("unchanged", of="loss").loc["window"]
    assert got.tolist() == pytest.approx(expected, rel=1e-3)
    difference, low, high = result.versus("unchanged").loc["window"]
    assert low < difference == 0 < high


@pytest.mark.parametrize("by", [None, "length", "kind"])
def test_nothing_is_cut_off_at_the_width_of_one_column(by):
    result = compare(tiny_model(), QUESTIONS, {"a $\\long$ name for a window": window})
    figure = Figure(figsize=(3.3, 2.8), layout="constrained")
    ax = figure.add_subplot()
    assert result.plot(by, ax=ax) is figure
    figure.savefig(io.BytesIO())
    box = ax.get_tightbbox()
    assert box.x0 >= 0 and box.x1 <= figure.bbox.x1 and box.y0 >= 0 and box.y1 <= figure.bbox.y1


def test_markup_shows_as_text():
    result = compare(tiny_model(), [{"prompt": "a", "answer": "<b>$x$</b>", "loss": "mine"}])
    for html in (result._repr_html_(), result.answers.head()._repr_html_()):
        assert "&lt;b&gt;" in html and "$x$" not in html
    assert result.answers["user_loss"].tolist() == ["mine"]


def test_the_figure_has_each_methods_accuracy_by_length():
    def by_its_length(generated, answer):
        return len(answer) / 4

    result = compare(tiny_model(), QUESTIONS, {"_mine": window}, score=by_its_length)
    (ax,) = result.plot("length").axes
    assert [text.get_text().strip() for text in ax.get_legend().texts] == ["unchanged", "_mine"]
    assert [text.get_text() for text in ax.get_xticklabels()] == ["13", "23"]
    assert [list(line.get_ydata()) for line in ax.lines] == [[0.5, 1]] * 2


def result_with(values):
    """Two methods, which get every second question right. `values` are those of the column x."""
    numbers = range(len(values))
    questions = [{"prompt": str(n), "answer": "a", "x": values[n]} for n in numbers]
    replies = [(label, n, "", n % 2 == 0, 1.0) for label in "ab" for n in numbers]
    replies = pd.DataFrame(replies, columns=OWN_COLUMNS)
    return answer_comparison(replies, questions, about={}, partial=False)


def test_scattered_lengths_are_grouped_and_those_of_a_sweep_are_not():
    scattered = [length + extra for length in (512, 1024, 2048, 8192) for extra in range(-3, 4)]
    table = result_with(scattered).table_by("x").loc["a"]
    assert table.index.name == "median x"
    assert table["questions"].to_dict() == {512: 7, 1024: 7, 2048: 7, 8192: 7}
    assert table["accuracy"].tolist() == pytest.approx([4 / 7, 3 / 7] * 2)
    assert result_with(scattered * 2).table_by("x").loc["a"].index.tolist() == scattered


@pytest.mark.parametrize("values", [[n / 6 for n in range(7)], [f"multikey_{n}" for n in range(8)]])
def test_tick_labels_do_not_run_into_each_other(values):
    figure = result_with(values).plot("x")
    figure.draw_without_rendering()
    upright = [label for label in figure.axes[0].get_xticklabels() if not label.get_rotation()]
    assert len(upright) == (0 if isinstance(values[0], str) else len(values))
    boxes = [label.get_window_extent() for label in upright]
    assert all(left.x1 < right.x0 for left, right in itertools.pairwise(boxes))


def test_a_length_column_in_other_capitals_is_the_length():
    result = compare(tiny_model(), [{"Prompt": "a", "Answer": "b", "Length ": 4096}])
    assert result.answers["length"].tolist() == [4096]


RECORDS = [
    {"prompt": 'Line one,\n"two"', "answer": "007", "length": 64, "id": "01"},
    {"prompt": "12", "answer": "1.50", "length": 128, "id": "2"},
    {"prompt": "NA", "answer": "None", "length": 64, "id": "3"},
]
WRITERS = {
    "plain.csv": lambda table, path: table.to_csv(path, index=False),
    "with_index.csv": lambda table, path: table.to_csv(path),
    "excel.csv": lambda table, path: path.write_bytes(
        table.rename(columns={"prompt": "Prompt "})
        .to_csv(index=False, sep=";")
        .replace("\n", "\r\n")
        .encode("utf-8-sig")
    ),
    "lines.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "array.json": lambda table, path: table.to_json(path, orient="records", indent=2),
    "numbers.jsonl": lambda _, path: path.write_text(
        "\n\n".join(map(json.dumps, RECORDS)).replace('"1.50"', "1.50")
    ),
    "table.parquet": lambda table, path: table.to_parquet(path),
}


@pytest.mark.parametrize("name", [*WRITERS, "DataFrame", "iterable"])
def test_every_source_gives_the_questions_as_they_were_typed(name, tmp_path):
    sources = {"DataFrame": pd.DataFrame(RECORDS), "iterable": iter(RECORDS)}
    if name in WRITERS:
        WRITERS[name](pd.DataFrame(RECORDS), tmp_path / name)
    questions = read_questions(sources.get(name, str(tmp_path / name)))
    assert [{"prompt": q.prompt, "answer": q.answer, **q.columns} for q in questions] == RECORDS


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ([QUESTIONS[0], {"prompt": "a"}], "row 1 .* has no 'answer'"),
        ([QUESTIONS[0], {"prompt": "a", "answer": " "}], "row 1 .* empty answer"),
        ([{"prompt": "a", "answer": []}], "row 0 .* empty answer"),
        ([{"prompt": "", "answer": "a"}], "prompt in row 0 .* is empty"),
        ([{"prompt": "a", "answer": 7.0}], "answer in row 0 .* must be a string"),
        (pd.DataFrame({"prompt": "a", "answer": ["b", None]}, [4, 9]), "row 9 .* empty answer"),
        (["a"], "must be a dict"),
        ({"train": QUESTIONS}, "splits"),
        ([], "no questions"),
        (b"prompt,answer\na,b\n\nc,\n", r"row 2 \(line 4\) has an empty answer"),
        (b"question,answer\na,b\n", "has no 'prompt'"),
        (b"prompt,answer\na,\"['b', 'c']\"\n", "JSONL"),
        (b'prompt,answer\na,"[ ""b"", ""c"" ]"\n', "JSONL"),
        ({"prompt": ["a"], "answer": ["b"]}, "pandas.DataFrame"),
    ],
)
def test_a_bad_question_is_named_by_its_row(source, named, tmp_path):
    if isinstance(source, bytes):
        (tmp_path / "q.csv").write_bytes(source)
        source = tmp_path / "q.csv"
    with pytest.raises(kit.KitError, match=named):
        read_questions(source)
