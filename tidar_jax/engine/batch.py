"""The host's side of a decode state: which request is in which row."""

import jax
import numpy as np

from tidar_jax.decoding import loop
from tidar_jax.decoding.prefill import prefill
from tidar_jax.decoding.state import DecodeState, Settings
from tidar_jax.engine import plan
from tidar_jax.engine.model import Model
from tidar_jax.engine.requests import Completion, Request, complete

# Stop strings are found on the host. Tokens decoded past one are thrown away.
STEPS_BETWEEN_STOP_CHECKS = 8
STEPS_BETWEEN_INTERRUPT_CHECKS = 256


class Batch:
    """Rows that are refilled as their requests end. The cache grows with the text."""

    def __init__(self, model: Model, rows: int, draft_len: int) -> None:
        self.model, self.rows, self.draft_len = model, rows, draft_len
        self.state: DecodeState | None = None
        self.running: dict[int, tuple[int, Request]] = {}
        """For each busy row, the caller's key and the request."""

    def add(self, key: int, request: Request) -> None:
        """Prefills a request alone, to pay for no other prompt's length, and inserts it."""
        row = next(row for row in range(self.rows) if row not in self.running)
        prefilled = self._prefill(request)
        if not self.running:
            self.state = None  # frees the old cache before the new one is made
            self.state = self._resized(prefilled, prefilled.capacity)
        else:
            assert self.state is not None
            self.state = loop.insert(self._resized(self.state, prefilled.capacity), row, prefilled)
        self.running[row] = (key, request)

    def advance(self, *, refilling: bool = False) -> list[tuple[int, Completion]]:
        """Decodes for a while, or if `refilling` until a row ends, and hands over what finished."""
        assert self.state is not None
        params, state = self.model.params, self.state
        has_stops = any(request.options.stop for _, request in self.running.values())
        max_steps = STEPS_BETWEEN_STOP_CHECKS if has_stops else STEPS_BETWEEN_INTERRUPT_CHECKS
        state = loop.advance(params, state, max_steps, len(self.running) if refilling else 1)

        tokens, steps, starts, counts, active = jax.device_get(
            (state.tokens, state.step_of_token, state.prompt_len, state.reply_len, state.active)
        )
        finished = []
        for row, (key, request) in list(self.running.items()):
            if active[row] and not request.options.stop:
                continue
            reply = (row, slice(starts[row], starts[row] + counts[row]))
            completion = complete(
                self.model, request, tokens[reply].tolist(), steps[reply].tolist()
            )
            if not active[row] or completion.finish_reason == "stop":
                finished.append((key, completion))
                del self.running[row]

        busy = np.array([row in self.running for row in range(self.rows)])
        self.state = state.replace(active=jax.device_put(busy))
        longest = int((starts + counts)[busy].max(initial=0))
        self.state = self._resized(self.state, plan.capacity_for(params, longest, self.draft_len))
        return finished

    def _prefill(self, request: Request) -> DecodeState:
        params, options, length = self.model.params, request.options, len(request.prompt)
        tokens = np.zeros((1, plan.capacity_for(params, length, self.draft_len)), np.int32)
        tokens[0, :length] = request.prompt
        settings = Settings.create(
            1,
            max_new_tokens=min(options.max_new_tokens, params.config.context_len),
            temperature=options.temperature,
            top_k=min(options.top_k or 0, params.config.vocab_size),
            top_p=options.top_p or 1.0,
            seed=[request.seed],
        )
        return prefill(params, tokens, np.array([length], np.int32), settings, self.draft_len)

    def _resized(self, state: DecodeState, capacity: int) -> DecodeState:
        """The state with all our rows, and with at least this capacity."""
        shape = (self.rows, max(capacity, state.capacity))
        return state if state.tokens.shape == shape else loop.resize(state, *shape)
