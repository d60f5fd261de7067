"""LoRA, tuned prompts and new tokens, and the folders that they are saved in."""
