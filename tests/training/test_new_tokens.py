import pytest
import torch

import kit
from tests.tiny import VOCAB, logits, tiny_model, tiny_tokenizer, token_ids
from tests.training.helpers import NEW_TOKENS, grown_tokenizer, loaded_logits


@pytest.mark.parametrize(
    ("tied", "scheme"),
    [(False, None), (True, None), (False, "int4"), (True, "int4"), (True, "nf4")],
)
def test_the_vocabulary_grows_and_never_shrinks(tmp_path, tied, scheme):
    model = tiny_model(tie_word_embeddings=tied)
    tokenizer = tiny_tokenizer()
    if scheme:
        kit.quantize(model, scheme)
    before = logits(model)
    assert kit.resize_vocab(model, tokenizer) == VOCAB > len(tokenizer)
    tokenizer.add_tokens(NEW_TOKENS)
    assert kit.resize_vocab(model, tokenizer) == kit.resize_vocab(model, tokenizer) == 320
    torch.testing.assert_close(logits(model)[..., :VOCAB], before, rtol=0, atol=1e-6)

    old, new = model.get_input_embeddings()(torch.arange(320, device=model.device)).split(VOCAB)
    assert 0.01 < (new - old.mean(dim=0)).std() / old.std() < 0.2
    assert logits(model, token_ids(1, 1)).shape[-1] == 320
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    model.save_pretrained(tmp_path)
    assert torch.equal(loaded_logits(tmp_path), logits(model))


def test_a_head_with_an_adapter_is_refused_before_anything_grows():
    tuned = kit.add_lora(tiny_model(), targets="lm_head")
    with pytest.raises(kit.KitError, match="before adding an adapter"):
        kit.resize_vocab(tuned, grown_tokenizer())
    assert len(tuned.get_input_embeddings().weight) == tuned.config.vocab_size == VOCAB
