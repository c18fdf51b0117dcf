"""Hugging Face folders, PEFT LoRAs, and downloads from the hub."""
