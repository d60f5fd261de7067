"""For tests of prompts and windows: tokenizers that add special tokens, and what a model reads."""

from tokenizers import processors

from tests.tiny import tiny_tokenizer

BOS = 258
TEMPLATE = "<s>{% for message in messages %}<pad>{{ message.content }}</s>{% endfor %}<pad>Reply: "


def framing_tokenizer(template="<s> $A </s>"):
    tokenizer = tiny_tokenizer(bos_token="<s>", pad_token="<pad>", chat_template=TEMPLATE)
    marks = [("</s>", 0), ("<pad>", 1), ("<s>", BOS)]
    processor = processors.TemplateProcessing(template, special_tokens=marks)
    tokenizer.backend_tokenizer.post_processor = processor
    return tokenizer


def record_inputs(model):
    """A list that gets the token ids of each later pass."""
    seen = []
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: seen.append(args[0].flatten().cpu()))
    return seen
