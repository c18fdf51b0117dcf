"""Between text and token ids: the tokenizer, chat templates and stop strings."""
