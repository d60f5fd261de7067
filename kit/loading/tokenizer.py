"""Opening a checkpoint's tokenizer, and repairing what tokenizers commonly get wrong.

Those of ChatGLM2, ChatGLM3 and GLM-4 are rebuilt from `tokenizer.model` as ordinary fast tokenizers.
The originals spell two tokens "sop" and "eop", and insert them by id. Here they are "<sop>" and "<eop>", so that
a chat template can write them and "philosophy" stays whole.
"""

import base64
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import (
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils_base import VERY_LARGE_INTEGER

from kit.checkpoint import Checkpoint, read_json
from kit.config.open_config import OpenedConfig
from kit.errors import KitError
from kit.loading.convert import is_chatglm
from kit.rope.remapping import Remapping
from kit.training.saved_patches import extended_length

VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
    "spiece.model",
    "sentencepiece.bpe.model",
)
SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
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


def open_tokenizer(
    checkpoint: Checkpoint, opened: OpenedConfig | None, repairs: list[str]
) -> PreTrainedTokenizerBase:
    """`opened` is the config of the model beside it, if there is one."""
    # Given no vocabulary, transformers returns an empty tokenizer without a warning.
    if not (vocabulary := checkpoint.find_any(VOCABULARIES)):
        advice = (
            checkpoint.other_kind()
            or "Use kit.load_model, and kit.load_tokenizer on another source."
        )
        raise KitError(
            f"{checkpoint.name!r} has no tokenizer.json, tokenizer.model or other vocabulary. {advice}"
        )
    if opened and is_chatglm(opened.translation) and (path := checkpoint.find("tokenizer.model")):
        return glm_tokenizer(path, opened.translation.layout.split()[0], checkpoint)
    # They are fetched here because transformers would take a Hub outage for their absence.
    settings, *_ = [checkpoint.find(name, absent_if_offline=True) for name in SETTINGS]
    if vocabulary.name != "tokenizer.json" and (
        "auto_map" in read_json(settings) if settings else opened is None
    ):
        raise KitError(
            f"The tokenizer in {checkpoint.name!r} may need its own code, which is never run. If it is ChatGLM's, "
            'pass family="chatglm2", "chatglm3" or "glm-4".'
        )
    config = opened.config if opened and not opened.translation.unsupported else None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            checkpoint.name, config=config, trust_remote_code=False, **checkpoint.hub_options
        )
    except Exception as error:
        raise KitError(f"Could not load the tokenizer in {checkpoint.name!r}: {error}") from error
    vocab_size = getattr(opened.config.get_text_config(), "vocab_size", None) if opened else None
    repairs += repair_tokenizer(tokenizer, vocab_size=vocab_size)
    return tokenizer


def repair_tokenizer(
    tokenizer: PreTrainedTokenizerBase, *, vocab_size: int | None = None
) -> list[str]:
    """Repair a tokenizer in place so that it can pad on either side, and list the repairs. `load` does this itself.

    A pad token is one that the model already has, since a new one would need a new embedding row.
    """
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise KitError(f"Expected a transformers tokenizer; got a {type(tokenizer).__name__}.")
    repairs, known = [], range(vocab_size or len(tokenizer))
    if not type(tokenizer)._pad.__module__.startswith("transformers.") and "_pad" not in vars(
        tokenizer
    ):
        tokenizer._pad = partial(PreTrainedTokenizerBase._pad, tokenizer)
        repairs.append(
            "the tokenizer had its own _pad: it uses transformers', which makes no position_ids"
        )
    spares = [
        i
        for i in (tokenizer.eos_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id)
        if i in known
    ]
    if tokenizer.pad_token_id not in known and spares:
        problem = (
            "no pad token" if tokenizer.pad_token is None else "a pad token that the model lacks"
        )
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(spares[0])
        repairs.append(f"the tokenizer had {problem}: it pads with {tokenizer.pad_token}")
    return repairs


def repair_tokenizer_length(
    tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, remapping: Remapping | None
) -> list[str]:
    """A tokenizer from before its model was scaled or remapped would cut at the old length."""
    before = tokenizer.model_max_length
    reach = min(extended_length(config, remapping), VERY_LARGE_INTEGER)
    if before >= reach:
        return []
    tokenizer.model_max_length = reach
    change = "removed" if reach == VERY_LARGE_INTEGER else f"set to the extended length, {reach:,}"
    return [f"the tokenizer's model_max_length was {before:,}: {change}"]


def glm_tokenizer(path: Path, generation: str, checkpoint: Checkpoint) -> PreTrainedTokenizerBase:
    """`generation` is "chatglm2", "chatglm3" or "glm-4". Every text starts with [gMASK] and <sop>.

    A chat template and added tokens that `checkpoint` has of its own are kept.
    """
    try:
        core = _from_ranks(path) if generation == "glm-4" else _from_sentencepiece(path)
    except (OSError, RuntimeError, ValueError) as error:
        raise KitError(f"{path} is not the tokenizer.model of {generation}: {error}") from error
    if generation == "glm-4":
        added, template = (
            ["<|endoftext|>", *MARKS, *ROLES, *MEDIA],
            ROLES_TEMPLATE.replace("GAP", ""),
        )
        named = {"eos_token": added[0], "pad_token": added[0]}
    else:
        added = [*MARKS, *ROLES] if generation == "chatglm3" else [*MARKS]
        template = (
            ROLES_TEMPLATE.replace("GAP", " ") if generation == "chatglm3" else ROUNDS_TEMPLATE
        )
        named = {"eos_token": "</s>", "pad_token": "<unk>", "unk_token": "<unk>"}

    core.add_special_tokens(added)
    settings = _json_in(checkpoint, "tokenizer_config.json")
    _add_own_tokens(core, settings, checkpoint)
    named |= {
        name: own
        for name in named
        if isinstance(own := settings.get(name), str) and own in core.get_vocab()
    }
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


def _own_template(settings: Mapping[str, object], checkpoint: Checkpoint) -> Any:
    path = checkpoint.find("chat_template.jinja", absent_if_offline=True)
    template = path.read_text(encoding="utf-8-sig") if path else settings.get("chat_template")
    return template.replace("[gMASK]sop", "[gMASK]<sop>") if isinstance(template, str) else template


def _add_own_tokens(core: Tokenizer, settings: Mapping[str, Any], checkpoint: Checkpoint) -> None:
    """Each must get the id that it was saved with, since that is its row of the embedding."""
    listed = {
        index: {"content": token}
        for token, index in _json_in(checkpoint, "added_tokens.json").items()
    }
    try:
        listed |= {
            int(index): token
            for index, token in (settings.get("added_tokens_decoder") or {}).items()
        }
        tokens = {index: AddedToken(**listed[index]) for index in sorted(listed)}
    except (AttributeError, TypeError, ValueError) as error:
        raise KitError(
            f"The added tokens in {checkpoint.name!r} cannot be read: {error}"
        ) from error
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
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
    )
    steps = [
        decoders.Replace(SPACE, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    core.decoder = decoders.Sequence(steps)
    if core.encode(PROBE).ids != original.encode(PROBE):
        raise ValueError("it splits text by other rules")
    return core


def _from_ranks(path: Path) -> Tokenizer:
    """A tiktoken table: on each line a token's bytes in base64, and its rank."""
    letters, rows = (
        bytes_to_unicode(),
        (line.split() for line in path.read_bytes().splitlines() if line),
    )
    ranks = {
        "".join(map(letters.get, base64.b64decode(token, validate=True))): int(rank)
        for token, rank in rows
    }
    core = Tokenizer(models.BPE(ranks, _merges(ranks), ignore_merges=True))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(GLM4_WORDS), "isolated"), as_bytes]
    )
    core.decoder = decoders.ByteLevel()
    return core


def _merges(ranks: Mapping[str, float]) -> Sequence[tuple[str, str]]:
    """Every way to make a token of two others, those of the lowest-ranked token first."""
    splits = (
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
    )
    return [(left, right) for left, right in splits if left in ranks and right in ranks]
