"""The text of each token, as it was typed."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from weakref import WeakKeyDictionary

from torch import nn
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from kit.errors import check_tokenizer
from kit.model.parts import find_decoder

SENTENCEPIECE_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}
_TOKENIZERS: WeakKeyDictionary[nn.Module, PreTrainedTokenizerBase] = WeakKeyDictionary()


def remember_tokenizer(model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> None:
    """So that a result can name a token in words. It is not saved with the model."""
    _TOKENIZERS[find_decoder(model)] = tokenizer


def tokenizer_of(model: nn.Module) -> PreTrainedTokenizerBase | None:
    """The tokenizer that `kit.load` returned with `model`, if it did."""
    return _TOKENIZERS.get(find_decoder(model))


def token_texts(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> list[str]:
    r"""A string for each token of a text. Joined, they give the text.

    A character that spans several tokens belongs to the first of them, so the others may be empty.
    A byte that is part of no character shows as an escape, such as `\xf0`.
    """
    check_tokenizer(tokenizer)
    known = {token: _token_bytes(tokenizer, token) for token in set(ids)}
    pieces = [known[token] for token in ids]
    if pieces and _spaces_dropped(tokenizer, ids[0]):
        pieces[0] = pieces[0][1:]  # SentencePiece added this space, and nobody typed it
    data = b"".join(pieces)
    edges = _character_edges(data)
    token_edges = accumulate(map(len, pieces), initial=0)
    cuts = [edges[bisect_left(edges, edge)] for edge in token_edges]
    return [data[start:stop].decode(errors="backslashreplace") for start, stop in pairwise(cuts)]


def _character_edges(data: bytes) -> list[int]:
    """The offsets at which `data` can be cut without splitting a character."""
    characters = data.decode(errors="surrogateescape")
    sizes = (len(character.encode(errors="surrogateescape")) for character in characters)
    return list(accumulate(sizes, initial=0))


def lone_token_text(tokenizer: PreTrainedTokenizerBase, token: int) -> str:
    """One token as it reads inside a text. Part of a character shows as escaped bytes."""
    return _token_bytes(tokenizer, token).decode(errors="backslashreplace")


def with_leading_space(tokenizer: PreTrainedTokenizerBase, first_token: int, text: str) -> str:
    """Decoded `text` as it reads inside a text. SentencePiece drops the space before it."""
    return text.rjust(len(text) + _spaces_dropped(tokenizer, first_token))


def _spaces_dropped(tokenizer: PreTrainedTokenizerBase, first_token: int) -> int:
    inside_a_text = _leading_spaces(lone_token_text(tokenizer, first_token))
    at_the_start = _leading_spaces(_decode(tokenizer, first_token))
    return max(0, inside_a_text - at_the_start)


def _leading_spaces(text: str) -> int:
    return len(text) - len(text.lstrip(" "))


def _token_bytes(tokenizer: PreTrainedTokenizerBase, token: int) -> bytes:
    """`decode` alone would lose a leading space, and the bytes of an incomplete character."""
    piece = tokenizer.convert_ids_to_tokens(token)
    if piece is None:  # a model may have more embedding rows than its tokenizer has tokens
        return f"<id {token}>".encode()
    byte = re.fullmatch("<0x([0-9A-F]{2})>", piece)
    if byte:
        return bytes.fromhex(byte[1])
    text = _decode(tokenizer, token)
    if SENTENCEPIECE_SPACE in piece and SENTENCEPIECE_SPACE not in text:
        return piece.replace(SENTENCEPIECE_SPACE, " ").encode()
    if "\N{REPLACEMENT CHARACTER}" in text and set(piece) <= BYTE_OF_LETTER.keys():
        return bytes(BYTE_OF_LETTER[letter] for letter in piece)
    return text.encode()


def _decode(tokenizer: PreTrainedTokenizerBase, token: int) -> str:
    return tokenizer.decode([token], clean_up_tokenization_spaces=False)
