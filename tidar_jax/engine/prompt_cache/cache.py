"""`PromptCache`: one model's use of a folder, which all of its replicas share."""

import functools
import hashlib
import hmac
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from tidar_jax import files
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.prompt_cache.folder import FORMAT_VERSION, PromptFolder, file_name, register
from tidar_jax.engine.prompt_cache.identity import identity_of
from tidar_jax.engine.request import Caller
from tidar_jax.errors import Section, UsageError, first_line

log = logging.getLogger(__name__)
READERS = ThreadPoolExecutor(2, "tidar-cache-read")
SCRYPT_COST = {"n": 1 << 14, "r": 8, "p": 1}
"""About 50 ms and 16 MiB for each guess at a caller's key."""


class PromptCacheOptions(Section):
    prompt_cache: str | None = Field(
        default=None, min_length=1, description="a folder that keeps prefixes across restarts"
    )
    prompt_cache_gb: float = Field(
        default=10, gt=0, le=1e6, description="the most that this folder's files may take, in GB"
    )

    def open_folder(self) -> PromptFolder | None:
        """Refuses a folder that cannot be used, unless only its disk is full."""
        if not self.prompt_cache:
            return None
        parent = Path(self.prompt_cache).expanduser().resolve()
        folder = PromptFolder(parent, int(self.prompt_cache_gb * 1e9))
        try:
            folder.create()
        except OSError as error:
            if not files.disk_full_cause(error):
                raise UsageError(f"--prompt-cache: cannot use {parent}: {error}") from None
        register(folder.path)
        return folder


class Unit(NamedTuple):
    """A page of one cache group, or its recurrent state at that page's end."""

    caller: Caller
    group: int
    page_hash: bytes


class PromptCache:
    def __init__(self, folder: PromptFolder, model: Model) -> None:
        self.folder, self._identity = folder, READERS.submit(identity_of, model)
        self._failing: set[str] = set()

    def name_of(self, unit: Unit) -> str:
        """The name shows nothing without the caller's key. The first call for a caller is slow."""
        described = b"%d %d %s" % (FORMAT_VERSION, unit.group, self._identity.result())
        key = _key_of(unit.caller, self.folder.salt())
        return file_name(hmac.digest(key, described + unit.page_hash, "sha256"))

    def report(self, action: str, error: BaseException | None) -> None:
        """Logs the first failure to read or to write, and the next only after a success."""
        if not error:
            self._failing.discard(action)
        elif action not in self._failing:
            self._failing.add(action)
            notice = "Cannot %s the prompt cache in %s, which affects no reply: %s"
            log.warning(notice, action, self.folder.path, first_line(error))


@functools.lru_cache(maxsize=4096)
def _key_of(caller: Caller, salt: bytes) -> bytes:
    """Whoever has the files could guess a caller's system prompt, and then try API keys."""
    return hashlib.scrypt(json.dumps(caller).encode(), salt=salt, dklen=32, **SCRYPT_COST)
