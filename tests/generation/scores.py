import torch

import kit
from tests.tiny import DEVICE, tiny_tokenizer

PROMPTS = ["a", "a much longer prompt"]


def scores_of(generate):
    kept = []
    generate(logits_processor=[lambda _, scores: kept.append(scores) or scores], max_new_tokens=10)
    return torch.stack(kept)


def ours_and_theirs(model, prompts, **options):
    tokenizer = tiny_tokenizer(pad_token="<pad>", padding_side="left")
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    ours = scores_of(lambda **given: kit.generate(model, tokenizer, prompts, **given, **options))
    return ours, scores_of(lambda **given: model.generate(**batch, **given, pad_token_id=1))
