"""Models on disk: Hugging Face folders, run folders and drafter files."""
