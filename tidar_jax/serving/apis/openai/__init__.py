"""OpenAI's Completions, Chat Completions and Responses."""
