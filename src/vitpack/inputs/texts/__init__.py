"""Cleans and tokenizes texts, and expands the prompts of VLMs."""
