"""From a checkpoint to an ordinary transformers model and tokenizer."""
