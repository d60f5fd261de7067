"""Tokenizers that add special tokens, for the probes that build prompts and windows."""

from tokenizers import processors

from tests.tiny import tiny_tokenizer

BOS = 258
TEMPLATE = "<s>{% for message in messages %}<pad>{{ message.content }}</s>{% endfor %}<pad>Reply: "


def framing_tokenizer(template="<s> $A </s>"):
    tokenizer = tiny_tokenizer(bos_token="<s>", pad_token="<pad>", chat_template=TEMPLATE)
    marks = [("</s>", 0), ("<pad>", 1), ("<s>", BOS)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        template, None, marks
    )
    return tokenizer
