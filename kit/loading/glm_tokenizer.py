"""The tokenizers of ChatGLM2, ChatGLM3 and GLM-4, rebuilt as ordinary fast tokenizers.

The originals spell two tokens "sop" and "eop", and insert them by id. Here they are "<sop>" and
"<eop>", so that a chat template can write them and "philosophy" stays whole.
"""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from kit.checkpoint import Checkpoint, read_json
from kit.errors import KitError

START = ("[gMASK]", "<sop>")
MARKS = ("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>")
ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
MEDIA = ("<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>")
CHATGLM3_STOPS = (2, 64_795, 64_797)  # </s>, <|user|> and <|observation|>

SPACE = "\u2581"  # as SentencePiece writes it
PROBE = " Two  spaces,\ta tab\nand 12345 你好 \N{LATIN SMALL LIGATURE FI} \N{ROCKET}"
GLM4_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

ROUNDS_TEMPLATE = (
    "[gMASK]<sop>{% for message in messages %}"
    "{% if message.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception("
    "'ChatGLM2 takes user and assistant messages in turn, and no system message.') }}"
    "{% elif message.role == 'user' %}"
    "{{ '[Round %d]\\n\\n问\uff1a' % (loop.index0 // 2 + 1) + message.content + '\\n\\n' }}"
    "{% if add_generation_prompt or not loop.last %}{{ '答\uff1a' }}{% endif %}"
    "{% else %}{{ message.content + '\\n\\n' }}{% endif %}{% endfor %}"
)
# GAP stands for a space in ChatGLM3, which encodes the content apart from the line before it.
ROLES_TEMPLATE = (
    "[gMASK]<sop>{% for message in messages %}"
    "{% if message.role not in ['system', 'user', 'assistant', 'observation'] %}"
    "{{ raise_exception('The roles are system, user, assistant and observation.') }}{% endif %}"
    "{% set listed = message.tools if message.role == 'system' else none %}"
    "{% set content = (message.content or '')"
    " + ('\\n' + (listed | tojson(indent=4)) if listed else '') %}"
    "{{ '<|' + message.role + '|>' + (message.metadata or '') + '\\n'"
    " + ('GAP' + content if content else '') }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def _from_sentencepiece(path: Path) -> Tokenizer:
    original = SentencePieceProcessor(model_file=str(path))
    ids = {original.id_to_piece(index): index for index in range(len(original))}
    ranks = {piece: -original.get_score(index) for piece, index in ids.items()}
    core = Tokenizer(models.BPE(ids, _merges(ranks), unk_token="<unk>", byte_fallback=True))

    marking_spaces = [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
    core.normalizer = normalizers.Sequence(marking_spaces)
    decoding = [
        decoders.Replace(SPACE, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    core.decoder = decoders.Sequence(decoding)
    if core.encode(PROBE).ids != original.encode(PROBE):
        raise ValueError("it splits text by other rules")
    return core


def _from_ranks(path: Path) -> Tokenizer:
    """A tiktoken table: on each line a token's bytes in base64, and its rank."""
    letters = bytes_to_unicode()
    ranks = {}
    for line in filter(None, path.read_bytes().splitlines()):
        encoded, rank = line.split()
        token = "".join(letters[byte] for byte in base64.b64decode(encoded, validate=True))
        ranks[token] = int(rank)
    core = Tokenizer(models.BPE(ranks, _merges(ranks), ignore_merges=True))

    into_words = pre_tokenizers.Split(Regex(GLM4_WORDS), "isolated")
    into_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([into_words, into_bytes])
    core.decoder = decoders.ByteLevel()
    return core


def _merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Every way to make a token of two others, those of the lowest-ranked token first."""
    merges = []
    for token in sorted(ranks, key=ranks.__getitem__):
        for cut in range(1, len(token)):
            left, right = token[:cut], token[cut:]
            if left in ranks and right in ranks:
                merges.append((left, right))
    return merges


@dataclass(frozen=True)
class _Generation:
    read: Callable[[Path], Tokenizer]
    added_tokens: tuple[str, ...]  # in the order of their ids, which follow those of the file
    named_tokens: Mapping[str, str]
    chat_template: str


CHATGLM_TOKENS = {"eos_token": "</s>", "pad_token": "<unk>", "unk_token": "<unk>"}
GLM4_TOKENS = {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
GENERATIONS = {
    "chatglm2": _Generation(_from_sentencepiece, MARKS, CHATGLM_TOKENS, ROUNDS_TEMPLATE),
    "chatglm3": _Generation(
        _from_sentencepiece, (*MARKS, *ROLES), CHATGLM_TOKENS, ROLES_TEMPLATE.replace("GAP", " ")
    ),
    "glm-4": _Generation(
        _from_ranks,
        ("<|endoftext|>", *MARKS, *ROLES, *MEDIA),
        GLM4_TOKENS,
        ROLES_TEMPLATE.replace("GAP", ""),
    ),
}


def glm_tokenizer(path: Path, name: str, checkpoint: Checkpoint) -> PreTrainedTokenizerFast:
    """The tokenizer of the generation `name`, from its `tokenizer.model` at `path`.

    Every text starts with [gMASK] and <sop>. A chat template and added tokens that `checkpoint` has
    of its own are kept.
    """
    generation = GENERATIONS[name]
    try:
        core = generation.read(path)
    except (OSError, RuntimeError, ValueError) as error:
        raise KitError(f"{path} is not the tokenizer.model of {name}: {error}") from error
    core.add_special_tokens(list(generation.added_tokens))
    settings = _json_in(checkpoint, "tokenizer_config.json")
    _add_own_tokens(core, settings, checkpoint)

    named_tokens = dict(generation.named_tokens)
    for role in named_tokens:
        own = settings.get(role)
        if isinstance(own, str) and core.token_to_id(own) is not None:
            named_tokens[role] = own
    core.post_processor = _marking_starts(core, named_tokens["eos_token"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=_own_template(settings, checkpoint) or generation.chat_template,
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
        **named_tokens,
    )


def _marking_starts(core: Tokenizer, end: str) -> processors.TemplateProcessing:
    """A text gets the two start tokens, and a pair of texts gets the end token as well."""
    return processors.TemplateProcessing(
        single=[*START, "$A"],
        pair=[*START, "$A", "$B", end],
        special_tokens=[(token, core.token_to_id(token)) for token in (*START, end)],
    )


def _json_in(checkpoint: Checkpoint, filename: str) -> dict[str, Any]:
    """The content of a file of the checkpoint, if it has one. The values are not checked."""
    path = checkpoint.find(filename, absent_if_offline=True)
    return {} if path is None else read_json(path)


def _own_template(
    settings: Mapping[str, Any], checkpoint: Checkpoint
) -> str | list[dict[str, str]] | None:
    """A checkpoint may have one template, or a list of named ones."""
    path = checkpoint.find("chat_template.jinja", absent_if_offline=True)
    template = path.read_text(encoding="utf-8-sig") if path else settings.get("chat_template")
    if isinstance(template, str):
        return template.replace("[gMASK]sop", "[gMASK]<sop>")
    return template


def _add_own_tokens(core: Tokenizer, settings: Mapping[str, Any], checkpoint: Checkpoint) -> None:
    """Each must get the id that it was saved with, since that is its row of the embedding."""
    for index, token in _saved_tokens(settings, checkpoint).items():
        if core.id_to_token(index) in (token.content, f"<{token.content}>"):
            continue
        core.add_tokens([token])
        new_index = core.token_to_id(token.content)
        if new_index != index:
            raise KitError(
                f"{checkpoint.name!r} adds the token {token.content!r} with id {index}, but it "
                f"would get the id {new_index}. Is this the right family?"
            )


def _saved_tokens(settings: Mapping[str, Any], checkpoint: Checkpoint) -> dict[int, AddedToken]:
    """The added tokens from both files that may list them, in the order of their ids."""
    ids = _json_in(checkpoint, "added_tokens.json")
    described = settings.get("added_tokens_decoder") or {}
    try:
        options = {index: {"content": token} for token, index in ids.items()}
        options |= {int(index): token for index, token in described.items()}
        return {index: AddedToken(**options[index]) for index in sorted(options)}
    except (AttributeError, TypeError, ValueError) as error:
        raise KitError(
            f"The added tokens in {checkpoint.name!r} cannot be read: {error}"
        ) from error
