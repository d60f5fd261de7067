import base64
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

import kit
from tests.foreign import write_chatglm
from tests.tiny import SMOLLM

START = [64790, 64792]
HELLO = [{"role": "user", "content": "你好"}]
TRICKY_PIECES = [" ", "  ", "\n", "a", "the", "sop", "eop", "你", "好", "1", "-"]


@pytest.fixture(scope="module")
def original(chatglm_fixtures):
    return SentencePieceProcessor(model_file=str(chatglm_fixtures / "tokenizer.model"))


@pytest.fixture(scope="module")
def second(chatglm_fixtures):
    return kit.load_tokenizer(chatglm_fixtures, family="chatglm2")


@pytest.fixture(scope="module")
def third(chatglm_fixtures):
    return kit.load_tokenizer(chatglm_fixtures / "tokenizer.model", family="chatglm3")


def chat_ids(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@settings(max_examples=150)
@given(st.text() | st.lists(st.sampled_from(TRICKY_PIECES)).map("".join))
def test_any_text_as_sentencepiece_encodes_it(original, second, text):
    ids = second(text)["input_ids"]
    assert ids == START + original.encode(text)
    assert second.decode(ids, skip_special_tokens=True) == original.decode(ids[2:])


def test_a_long_text(original, second):
    assert second(kit.sample_text())["input_ids"] == START + original.encode(kit.sample_text())


def test_padding_pairs_and_ids_past_the_last_token(original, second):
    batch = second(["people", "a philosophy of people"], padding=True)
    assert batch["input_ids"][0] == [0, 0, 0, *START, *original.encode("people")]
    assert batch["attention_mask"][0] == [0, 0, 0, 1, 1, 1]
    pair = second("a", "b")["input_ids"]
    assert pair == [*START, *original.encode("a"), *original.encode("b"), 2]
    assert second.decode([*original.encode("a"), 65000]) == "a"


def test_chatglm2_chat(original, second):
    round_one = [790, 30951, 517, 30910, 30939, 30996, 13, 13]
    question = [54761, 31211, 39701, 13, 13]
    assert chat_ids(second, HELLO) == [*START, *round_one, *question, 55437, 31211]
    messages = [*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO]
    text = "[Round 1]\n\n问\uff1a你好\n\n答\uff1aHi\n\n[Round 2]\n\n问\uff1a你好\n\n答\uff1a"
    assert chat_ids(second, messages) == START + original.encode(text)


def test_chatglm3_chat(original, third):
    assert chat_ids(third, HELLO) == [*START, 64795, 30910, 13, 36474, 54591, 64796]
    tools = [{"name": "天气", "needs": "<city>"}]
    messages = [
        {"role": "system", "content": "Tools:", "tools": tools},
        {"role": "assistant", "metadata": "weather", "content": " two\n lines"},
        {"role": "observation", "content": ""},
    ]
    listed = "Tools:\n" + json.dumps(tools, indent=4, ensure_ascii=False)
    parts = [64794, "\n", listed, 64796, "weather\n", " two\n lines", 64797, "\n", 64796]
    expected = []
    for part in parts:
        expected += [part] if isinstance(part, int) else original.encode(part)
    assert chat_ids(third, messages) == START + expected


def test_a_whole_checkpoint_chats_saves_and_stops(chatglm_fixtures, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.foreign.VOCAB", 65024)
    write_chatglm(tmp_path, _name_or_path="chatglm3-6b", padded_vocab_size=65024)
    shutil.copy(chatglm_fixtures / "tokenizer.model", tmp_path)
    model, tokenizer = kit.load(tmp_path)
    assert model.generation_config.eos_token_id == [2, 64795, 64797]
    prompts = ["你好", "A longer question, please"]
    together = kit.generate(model, tokenizer, prompts, chat=True, max_new_tokens=4)
    alone = kit.generate(model, tokenizer, prompts[0], chat=True, max_new_tokens=4)
    assert together[0].token_ids == alone.token_ids
    with pytest.raises(kit.KitError, match="roles are"):
        kit.generate(model, tokenizer, [{"role": "robot", "content": "x"}])

    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "new")
    for load in (kit.load_tokenizer, AutoTokenizer.from_pretrained):
        again = load(tmp_path / "new")
        assert chat_ids(again, HELLO) == chat_ids(tokenizer, HELLO)
        assert again(prompts, padding=True) == tokenizer(prompts, padding=True)


def write_ranks(folder, ranks):
    lines = [b"%s %d" % (base64.b64encode(token), rank) for token, rank in ranks.items()]
    (folder / "tokenizer.model").write_bytes(b"\n".join(lines))


@pytest.mark.hub
def test_glm4_reads_a_table_of_ranks(tmp_path):
    """GLM-4's own table is not at hand, so this writes another byte-level one in its format."""
    source = kit.load_tokenizer(SMOLLM)
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    ranks = {b"\0\0\0": 0}  # in place of the source's end token, which GLM-4 adds itself
    for token, rank in source.get_vocab().items():
        if rank > 0:
            ranks[bytes(map(byte_of.get, token))] = rank
    write_ranks(tmp_path, ranks)
    tokenizer = kit.load_tokenizer(tmp_path, family="glm-4")

    size = len(source)
    start = [size + 2, size + 4]
    text = "Unquestionably 你好 rotary people"
    assert tokenizer(text)["input_ids"] == start + source(text)["input_ids"]
    hello = source("\n你好")["input_ids"]
    assert chat_ids(tokenizer, HELLO) == [*start, size + 7, *hello, size + 8]
    assert tokenizer.pad_token_id == size


@pytest.mark.parametrize("family", ["chatglm2", "glm-4", None])
def test_another_file_is_refused(tmp_path, family):
    (tmp_path / "tokenizer.model").write_text("not a model")
    with pytest.raises(kit.KitError, match=r"tokenizer\.model of|pass family="):
        kit.load_tokenizer(tmp_path, family=family)


@pytest.fixture
def glm4_folder(tmp_path):
    """A vocabulary of the 256 bytes, after which GLM-4's own tokens take the ids up to 269."""
    write_ranks(tmp_path, {bytes([byte]): byte for byte in range(256)})
    return tmp_path


@pytest.mark.parametrize("in_one_file", [True, False])
def test_a_checkpoints_own_template_and_tokens_are_kept(glm4_folder, in_one_file):
    template = "[gMASK]sop{{ messages[0].content }}<new>"
    if in_one_file:
        tokens = {
            "260": {"content": "sop", "special": True},
            "270": {"content": "<new>", "special": True},
        }
        settings = {"chat_template": template, "added_tokens_decoder": tokens}
        (glm4_folder / "tokenizer_config.json").write_text(json.dumps(settings))
    else:
        (glm4_folder / "chat_template.jinja").write_text(template)
        (glm4_folder / "added_tokens.json").write_text(json.dumps({"<new>": 270}))
    tokenizer = kit.load_tokenizer(glm4_folder, family="glm-4")
    assert chat_ids(tokenizer, [{"role": "user", "content": "a"}]) == [258, 260, ord("a"), 270]


def test_an_added_token_that_would_get_another_id_is_refused(glm4_folder):
    (glm4_folder / "added_tokens.json").write_text(json.dumps({"<new>": 300}))
    with pytest.raises(kit.KitError, match="'<new>' with id 300"):
        kit.load_tokenizer(glm4_folder, family="glm-4")


@pytest.mark.parametrize("content", [{"content": None}, {}])
def test_tools_in_a_system_message_with_no_content(glm4_folder, content):
    messages = [{"role": "system", "tools": [{"name": "tide"}]} | content, *HELLO]
    tokenizer = kit.load_tokenizer(glm4_folder, family="glm-4")
    assert '"tide"' in tokenizer.apply_chat_template(messages, tokenize=False)
