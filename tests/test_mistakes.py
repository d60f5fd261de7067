"""What a new user mistypes, across the whole API."""

import pytest
import torch

import kit
from kit.checkpoint import Checkpoint
from tests.tiny import tiny_model, tiny_tokenizer, token_ids

IDS = token_ids(1, 12)
SLIPS = {
    "a preset for a model": (lambda _: kit.load("llama-2-7b"), "is a preset"),
    "a preset for a tokenizer": (lambda _: kit.load_tokenizer("mistral-7b"), "is a preset"),
    "a preset for blocks": (lambda _: kit.plan_blocks("llama-2-70b", 40), "is a preset"),
    "a misspelt preset": (
        lambda _: kit.read_spec("llama2-7b"),
        "Did you mean the preset 'llama-2-7b'",
    ),
    "the prompt first": (
        lambda model: kit.generate(model, "Once", tiny_tokenizer()),
        "tokenizer must be",
    ),
    "no tokenizer to passkey": (
        lambda model: kit.passkey(model, None, lengths=400),
        "tokenizer must be",
    ),
    "no tokenizer to compare": (
        lambda model: kit.compare_quantization(model, IDS, ["int8"]),
        "tokenizer must be",
    ),
    "text to a view": (lambda model: kit.trace(model, IDS).view("text"), "tokenizer must be"),
    "a size to resize": (lambda model: kit.resize_vocab(model, 512), "tokenizer must be"),
    "a bare loss": (lambda _: kit.plot_losses(torch.ones(1, 4), 2), "must be a dict"),
    "a layer too many": (
        lambda model: kit.trace(model, IDS).view().plot_map(2, 0),
        "layer .* from -2 to 1",
    ),
    "a scheme": (lambda model: kit.quantize(model, "int-8"), "'int8', 'int4'"),
}


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.mark.parametrize(("call", "message"), SLIPS.values(), ids=SLIPS)
def test_the_error_names_the_slip(model, call, message, monkeypatch):
    monkeypatch.setattr(Checkpoint, "_download", lambda *_: None)  # a Hub that has nothing
    with pytest.raises(kit.KitError, match=message):
        call(model)


def test_every_view_counts_a_negative_layer_from_the_end(model):
    view = kit.trace(model, IDS).view()
    assert view.explore(-1).layer.value == 1
    assert view.plot_map(-1, 0).axes[0].get_title().startswith("layer 1,")
    assert view.plot_query(-1, 0, 5).axes[0].get_title().startswith("layer 1,")


@pytest.mark.parametrize(
    "call",
    [
        lambda model: kit.add_lora(kit.add_lora(model)),
        lambda model: kit.add_prompt(kit.add_lora(model), length=2),
        lambda model: kit.scale_rope(model, "yarn", factor=2),
        lambda _: kit.documents(["short", "long enough"], tiny_tokenizer(), length=8),
    ],
)
def test_a_warning_points_at_the_users_line(call):
    model = tiny_model(rope_parameters={"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0})
    with pytest.warns(kit.KitWarning) as caught:
        call(model)
    places = {(one.filename, one.lineno) for one in caught if one.category is kit.KitWarning}
    assert places == {(__file__, call.__code__.co_firstlineno)}
