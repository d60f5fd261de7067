from contextlib import contextmanager

from safetensors.torch import load_file, save_file


@contextmanager
def editing_weights(folder):
    """The tensors in the folder's weight file, which is written again after the block."""
    path = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield weights
    save_file(weights, path, metadata={"format": "pt"})
