"""The prompt cache as one engine sees it. It lasts as long as that engine's pool."""

from tidar_jax.engine.prompt_cache.cache import PromptCache
from tidar_jax.engine.prompt_cache.loader import Loader
from tidar_jax.engine.prompt_cache.saver import Saver
from tidar_jax.engine.request import Request
from tidar_jax.engine.running.runner import Runner
from tidar_jax.engine.scheduling.memory import CacheMemory


class DiskPrefixes:
    """It implements the scheduler's `StoredPrefixes`."""

    def __init__(self, cache: PromptCache, memory: CacheMemory, runner: Runner) -> None:
        self.loader, self.saver = Loader(cache, memory, runner), Saver(cache, memory, runner)
        memory.on_publish = self.saver.published
        self._searched: set[Request] = set()
        """The waiting requests for which the folder has been searched, or is being searched."""

    def needs_search(self, request: Request) -> bool:
        return request.shares_cache and request not in self._searched

    def start_loading(self, request: Request) -> None:
        self._searched.add(request)
        self.loader.start(request)

    def is_loading(self, request: Request) -> bool:
        return self.loader.is_loading(request)

    def admitted(self, request: Request) -> None:
        self.forget(request)  # so that it is searched for again after a preemption
        self.saver.admitted(request)

    def forget(self, request: Request) -> None:
        self._searched.discard(request)
        self.loader.cancel(request)
