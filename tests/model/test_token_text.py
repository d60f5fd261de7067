import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

from kit.model.token_text import lone_token_text, token_texts, with_leading_space
from tests.tiny import tiny_tokenizer

SAMPLE = (
    "注意力 ok 👩‍🔬\n\n    if a < b :\tתדר ברק مرحبا   end . "
    "\N{REPLACEMENT CHARACTER} </script> $x$"
)


def byte_level():
    """With so few merges, some tokens hold the end of one character and the start of the next."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        [SAMPLE], trainers.BpeTrainer(vocab_size=280, initial_alphabet=alphabet)
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, clean_up_tokenization_spaces=True)


def sentencepiece():
    byte_pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = ["<unk>", "<s>", "</s>", *byte_pieces, "▁", "o", "k", "▁▁", "▁o", "▁ok"]
    merges = [("▁", "o"), ("▁o", "k"), ("▁", "▁")]
    return LlamaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=merges)


@pytest.fixture(scope="module", params=[tiny_tokenizer, byte_level, sentencepiece])
def tokenizer(request):
    return request.param()


@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")))
@example(text=SAMPLE)
def test_the_tokens_join_to_the_text_as_typed(tokenizer, text):
    ids = tokenizer("ok" + text, add_special_tokens=False).input_ids
    texts = token_texts(tokenizer, ids)
    assert len(texts) == len(ids)
    assert "".join(texts) == "ok" + text


def test_a_character_belongs_to_its_first_token_and_half_of_one_is_escaped():
    tokenizer = tiny_tokenizer()
    ids = tokenizer("a注😀").input_ids
    assert token_texts(tokenizer, ids[:-2]) == ["a", "注", "", "", r"\xf0", r"\x9f"]
    assert lone_token_text(tokenizer, ids[1]) == r"\xe6"
    assert token_texts(tokenizer, [999]) == ["<id 999>"]


@pytest.mark.parametrize(
    ("pieces", "expected"), [(["▁ok"], " ok"), (["▁▁", "▁ok"], "   ok"), (["k", "▁ok"], "k ok")]
)
def test_a_continuation_keeps_its_leading_spaces(pieces, expected):
    tokenizer = sentencepiece()
    ids = tokenizer.convert_tokens_to_ids(pieces)
    assert with_leading_space(tokenizer, ids[0], tokenizer.decode(ids)) == expected
