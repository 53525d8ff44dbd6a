"""Chat completions: images are encoded here, and the rest is left to an unmodified vLLM."""
