"""The live model: its layers, rotary embeddings, LM head and token inputs."""
