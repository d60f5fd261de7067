import torch
from transformers import TrainingArguments

import kit
from tests.tiny import logits, tiny_tokenizer

NEW_TOKENS = ["<a>", "<b>", "<c>"]  # one more than a tiny model has room for


@torch.no_grad()
def pretend_training(model, seed=1):
    """Move every trainable weight, so that a save which drops one of them gives other logits."""
    generator = torch.Generator().manual_seed(seed)
    for weight in trainable(model):
        weight.add_(torch.randn(weight.shape, generator=generator).to(weight) * 0.05)
    return model.eval()


def trained_lora(model, **options):
    return pretend_training(kit.add_lora(model, **options))


def trainable(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def grown_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(NEW_TOKENS)
    return tokenizer


def loaded_logits(source, ids=None, **options):
    return logits(kit.load_model(source, **options), ids)


def trainer_arguments(folder, **options):
    quiet = {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    return TrainingArguments(folder, **quiet, **options)


def contents(folder):
    """Every path under `folder`, with a file's bytes, or None for a folder."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }
