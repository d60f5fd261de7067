"""The tokenizers of ChatGLM2, ChatGLM3 and GLM-4, rebuilt from `tokenizer.model` as ordinary fast tokenizers.

The originals spell two tokens "sop" and "eop", and insert them by id. Here they are "<sop>" and "<eop>", so that
a chat template can write them and "philosophy" stays whole.
"""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from kit.checkpoint import Checkpoint, read_json
from kit.errors import KitError

SPACE = "\u2581"
MARKS = ("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>")
ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
MEDIA = tuple(f"<|{end}_of_{medium}|>" for medium in ("image", "video") for end in ("begin", "end"))
CHATGLM3_STOPS = (2, 64_795, 64_797)
GLM4_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
PROBE = " Two  spaces,\ta tab\nand 12345 你好 \N{LATIN SMALL LIGATURE FI} \N{ROCKET}"

ROUNDS_TEMPLATE = (
    "[gMASK]<sop>{% for message in messages %}"
    "{% if message.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('ChatGLM2 takes user and assistant messages in turn, and no system message.') }}"
    "{% elif message.role == 'user' %}"
    "{{ '[Round %d]\\n\\n问\uff1a' % (loop.index0 // 2 + 1) + message.content + '\\n\\n' }}"
    "{% if add_generation_prompt or not loop.last %}{{ '答\uff1a' }}{% endif %}"
    "{% else %}{{ message.content + '\\n\\n' }}{% endif %}{% endfor %}"
)
# ChatGLM3 encodes the content apart from the line before it, which gives it a leading space of its own: GAP.
ROLES_TEMPLATE = (
    "[gMASK]<sop>{% for message in messages %}"
    "{% if message.role not in ['system', 'user', 'assistant', 'observation'] %}"
    "{{ raise_exception('The roles are system, user, assistant and observation.') }}{% endif %}"
    "{% set listed = message.tools if message.role == 'system' else none %}"
    "{% set content = (message.content or '') + ('\\n' + (listed | tojson(indent=4)) if listed else '') %}"
    "{{ '<|' + message.role + '|>' + (message.metadata or '') + '\\n' + ('GAP' + content if content else '') }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def glm_tokenizer(path: Path, generation: str, checkpoint: Checkpoint) -> Any:
    """`generation` is "chatglm2", "chatglm3" or "glm-4". Every text starts with [gMASK] and <sop>.

    A chat template and added tokens that `checkpoint` has of its own are kept.
    """
    try:
        core = _from_ranks(path) if generation == "glm-4" else _from_sentencepiece(path)
    except (OSError, RuntimeError, ValueError) as error:
        raise KitError(f"{path} is not the tokenizer.model of {generation}: {error}") from error
    if generation == "glm-4":
        added, template = ["<|endoftext|>", *MARKS, *ROLES, *MEDIA], ROLES_TEMPLATE.replace("GAP", "")
        named = {"eos_token": added[0], "pad_token": added[0]}
    else:
        added = [*MARKS, *ROLES] if generation == "chatglm3" else [*MARKS]
        template = ROLES_TEMPLATE.replace("GAP", " ") if generation == "chatglm3" else ROUNDS_TEMPLATE
        named = {"eos_token": "</s>", "pad_token": "<unk>", "unk_token": "<unk>"}

    core.add_special_tokens(added)
    settings = _json_in(checkpoint, "tokenizer_config.json")
    _add_own_tokens(core, settings, checkpoint)
    named |= {name: own for name in named if isinstance(own := settings.get(name), str) and own in core.get_vocab()}
    marks = [(token, core.token_to_id(token)) for token in ("[gMASK]", "<sop>", named["eos_token"])]
    pair = f"[gMASK] <sop> $A $B {named['eos_token']}"
    core.post_processor = processors.TemplateProcessing("[gMASK] <sop> $A", pair, marks)
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=_own_template(settings, checkpoint) or template,
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
        **named,
    )


def _json_in(checkpoint: Checkpoint, filename: str) -> dict[str, Any]:
    return read_json(path) if (path := checkpoint.find(filename, absent_if_offline=True)) else {}


def _own_template(settings: Mapping[str, Any], checkpoint: Checkpoint) -> Any:
    path = checkpoint.find("chat_template.jinja", absent_if_offline=True)
    template = path.read_text(encoding="utf-8-sig") if path else settings.get("chat_template")
    return template.replace("[gMASK]sop", "[gMASK]<sop>") if isinstance(template, str) else template


def _add_own_tokens(core: Tokenizer, settings: Mapping[str, Any], checkpoint: Checkpoint) -> None:
    """Each must get the id that it was saved with, since that is its row of the embedding."""
    listed = {index: {"content": token} for token, index in _json_in(checkpoint, "added_tokens.json").items()}
    try:
        listed |= {int(index): token for index, token in (settings.get("added_tokens_decoder") or {}).items()}
        tokens = {index: AddedToken(**listed[index]) for index in sorted(listed)}
    except (AttributeError, TypeError, ValueError) as error:
        raise KitError(f"The added tokens in {checkpoint.name!r} cannot be read: {error}") from error
    for index, token in tokens.items():
        if core.id_to_token(index) not in (token.content, f"<{token.content}>"):
            core.add_tokens([token])
            if core.token_to_id(token.content) != index:
                raise KitError(
                    f"{checkpoint.name!r} adds the token {token.content!r} with id {index}, but it would get the id "
                    f"{core.token_to_id(token.content)}. Is this the right family?"
                )


def _from_sentencepiece(path: Path) -> Tokenizer:
    original = SentencePieceProcessor(model_file=str(path))
    ids = {original.id_to_piece(index): index for index in range(len(original))}
    ranks = {piece: -original.get_score(index) for piece, index in ids.items()}
    core = Tokenizer(models.BPE(ids, _merges(ranks), unk_token="<unk>", byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    if core.encode(PROBE).ids != original.encode(PROBE):
        raise ValueError("it splits text by other rules")
    return core


def _from_ranks(path: Path) -> Tokenizer:
    """A tiktoken table: on each line a token's bytes in base64, and its rank."""
    letters, rows = bytes_to_unicode(), (line.split() for line in path.read_bytes().splitlines() if line)
    ranks = {"".join(map(letters.get, base64.b64decode(token, validate=True))): int(rank) for token, rank in rows}
    core = Tokenizer(models.BPE(ranks, _merges(ranks), ignore_merges=True))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(GLM4_WORDS), "isolated"), as_bytes])
    core.decoder = decoders.ByteLevel()
    return core


def _merges(ranks: Mapping[str, float]) -> Sequence[tuple[str, str]]:
    """Every way to make a token of two others, those of the lowest-ranked token first."""
    splits = (
        (token[:cut], token[cut:]) for token in sorted(ranks, key=ranks.__getitem__) for cut in range(1, len(token))
    )
    return [(left, right) for left, right in splits if left in ranks and right in ranks]
