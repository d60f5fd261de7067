"""Weight-only quantization: packed layers, the rounding that fills them, and their saved form."""
