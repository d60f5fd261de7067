import torch


@torch.no_grad()
def pretend_training(model, seed=1):
    """Move every trainable weight, so that a save which drops one of them gives other logits."""
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(torch.randn(weight.shape, generator=generator).to(weight) * 0.05)
    return model.eval()


def contents(folder):
    """Every file and folder under `folder`, with its bytes."""
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }
