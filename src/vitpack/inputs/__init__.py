"""From what users have (files, pixels, texts, prompts) to what the towers take."""
