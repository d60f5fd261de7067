import pytest

import kit
from kit.bench import rope
from tests.tiny import tiny_model, tiny_tokenizer


def test_a_study_has_each_methods_perplexity_and_passkeys(monkeypatch):
    model = tiny_model(max_position_embeddings=200, num_hidden_layers=1)
    tokenizer = tiny_tokenizer()
    text = kit.sample_text()[:1000]
    monkeypatch.setattr(rope, "load", lambda *_, **__: (model, tokenizer))
    monkeypatch.setattr(rope, "sample_text", lambda: text)
    monkeypatch.setattr(rope, "CONTROL_LENGTH", 200)
    study = rope.Study("tiny", "float32", 240, 2, 300, (0.1,), 1, {"rerope": "rerope"})
    table, _ = rope.run_study(study)
    assert list(table.index) == ["unscaled", "rerope", "fitted", "recent text only"]

    kit.remap_positions(model, "rerope")
    losses = kit.loss_by_position(model, kit.documents(text, tokenizer, length=240, split=True)[:2])
    found = kit.passkey(model, tokenizer, lengths=300, depths=0.1, trials=1).table.iloc[-1]
    row = table.loc["rerope"]
    assert row["long_ppl"] == pytest.approx(losses[:, 199:].mean().exp().item(), rel=1e-4)
    assert row["nats_on_key"] == pytest.approx(found["loss"], rel=1e-4)
