"""Remembers which conversations of `--answers` are held out and which are for training, so that no
later run moves one to the other side. It holds only digests, and outlives the folder `run`."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tidar_jax import files

FORMAT_VERSION, FILE_NAME = 1, "held_out.json"


def digest_of(prompt: Sequence[int] | np.ndarray) -> str:
    return hashlib.sha256(np.asarray(prompt, "<i4").tobytes()).hexdigest()[:16]


def history_of(prompt: Sequence[int], chat: list[dict[str, Any]] | None) -> list[str]:
    """The digests of the prompts of each earlier reply in a chat, and last of its own. They hash
    the messages, since a template may write the date into the tokens."""
    if not chat:
        return [digest_of(prompt)]
    digest, history = hashlib.sha256(), []
    for turn in chat:
        if turn["role"] == "assistant":
            history.append(digest.hexdigest()[:16])
        digest.update(json.dumps([turn["role"], turn.get("content")], default=str).encode())
    return [*history, digest.hexdigest()[:16]]


@dataclass
class HeldOutRecord:
    held_out: set[str]
    """The digests of conversations, and of each of their prompts."""
    for_training: set[str]
    """The digests of conversations."""

    @classmethod
    def read(cls, folder: Path) -> "HeldOutRecord":
        if not (path := folder / FILE_NAME).exists():
            return cls(set(), set())
        stored = files.read_json(path)
        files.check_version(stored.get("format_version"), FORMAT_VERSION, path)
        return cls(set(stored["held_out"]), set(stored["for_training"]))

    def write(self, folder: Path) -> None:
        digests = {"held_out": sorted(self.held_out), "for_training": sorted(self.for_training)}
        files.write_json(folder / FILE_NAME, {"format_version": FORMAT_VERSION} | digests)

    def is_held_out(self, prompt: Sequence[int] | np.ndarray) -> bool:
        return digest_of(prompt) in self.held_out
