"""Distillation data for a drafter: replies that the backbone generates, and its hidden states."""
