import torch

import kit
from tests.tiny import DEVICE, tiny_tokenizer

PROMPTS = ["a", "a much longer prompt"]


def recorder(kept):
    """A logits processor that adds each step's scores to `kept`."""

    def record(_, scores):
        kept.append(scores)
        return scores

    return record


def ours_and_theirs(model, prompts, **options):
    """The scores of ten steps, from `kit.generate` and from `model.generate`."""
    tokenizer = tiny_tokenizer(pad_token="<pad>", padding_side="left")
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    ours, theirs = [], []
    options |= {"logits_processor": [recorder(ours)]}
    kit.generate(model, tokenizer, prompts, max_new_tokens=10, **options)
    model.generate(**batch, max_new_tokens=10, logits_processor=[recorder(theirs)], pad_token_id=1)
    return torch.stack(ours), torch.stack(theirs)
