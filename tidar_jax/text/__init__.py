"""Converts between text and token ids: tokenizers, chat templates, grammars and stop strings."""
