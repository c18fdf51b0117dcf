"""A request: what the caller asked for, and how far the engine has come with it.

    submit ──> WAITING ── admitted ──> RUNNING ── ends, fails or is aborted ──> FINISHED
                  ^                       │
                  └────── preempted ──────┘

A waiting request holds nothing on the device. A running one holds a row of the batch, or two with
guidance, and cache memory for each. A waiting request can also be aborted.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tidar_jax.engine.grammars.constraint import Constraint
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.planning.policy import Policy
from tidar_jax.engine.prediction import Prediction
from tidar_jax.engine.scheduling.memory import RowMemory
from tidar_jax.text.reply_parser import ReplyForm

if TYPE_CHECKING:
    from tidar_jax.engine.reply import Reply

Caller = tuple[str, str]
"""Who sent a request: the client that the server identified, and the `cache_salt` option."""


class Status(enum.Enum):
    WAITING = "waiting"
    RUNNING = "running"
    FINISHED = "finished"


@dataclass(eq=False)
class Row:
    """One row of the batch: a prompt, followed by the reply so far."""

    tokens: list[int]
    index: int = -1
    """Its place in the device's state, while its request is running."""
    memory: RowMemory = field(default_factory=RowMemory)
    cached: int = 0
    """How many of its tokens are in the cache, or will be when the launched steps have run."""
    is_long: bool = False
    """Whether it exceeded LongRoPE's original context when it was admitted."""

    @property
    def tokens_to_prefill(self) -> int:
        """The tokens left to prefill. The last token is not one: the next decode step reads it."""
        return len(self.tokens) - 1 - self.cached


@dataclass(eq=False, repr=False)
class Request:
    # What the caller asked for. The engine never changes these fields.

    prompt: np.ndarray
    options: DecodeOptions
    seed: int
    unconditional: np.ndarray | None = None
    """With guidance, the second row's prompt: the negative prompt, or the prompt's last token."""
    receive_cache: Callable[[Any], None] | None = None
    """Is called with the cached states of the prompt and the reply when the reply ends."""
    continues: bool = False
    """Whether the reply continues the prompt's text, rather than start a new turn of a chat."""
    form: ReplyForm | None = None
    """How to parse the reply, if it may hold reasoning or tool calls."""
    grammar: Constraint | None = None
    """The compiled grammar, at the start of the reply. Several requests may share it."""
    prediction: Prediction | None = None
    """The tokens of the option of that name. Without the option, they are ignored."""
    client: str = ""
    """The server's identifier for the client that sent it."""

    # The engine sets all the other fields. `dataclasses.replace` resets them, and so makes a new
    # request. These are set when it is submitted.

    status: Status = field(default=Status.WAITING, init=False)
    reply: "Reply" = field(init=False)
    max_reply_len: int = field(default=0, init=False)
    policy: Policy = field(default=Policy(), init=False)
    arrival: int = field(default=0, init=False)
    """Its place in the order of arrival."""
    awaits_programs: bool = field(default=False, init=False)
    """Whether another thread is compiling the programs of its plan. It is not admitted before."""

    # Its progress.

    rows: list[Row] = field(default_factory=list, init=False)
    """One row, or two with guidance. Both rows get the same reply."""
    reply_len: int = field(default=0, init=False)
    """How many tokens of the reply its rows hold."""
    steps: int = field(default=0, init=False)
    """The decode steps that produced those tokens."""
    in_flight: int = field(default=0, init=False)
    """The most tokens that the launched steps can still add to the reply."""
    prefilled: bool = field(default=False, init=False)
    has_draft_states: bool = field(default=False, init=False)
    """Whether its last step left the hidden states that the drafter starts from."""
    last_step: int = field(default=0, init=False)
    """The number of the last step in which it decoded."""
    cached_tokens: int | None = field(default=None, init=False)
    """How many of its prompt's tokens were already in the cache when it was first admitted."""
    saved_state: Any = field(default=None, init=False)
    """After a preemption, the drafting state of its rows, which their tokens do not determine."""
    on_trial_until: int = field(default=0, init=False)
    """After a failed step, no other request is admitted until this one's reply is this long."""

    # With a grammar.

    constraint: Constraint | None = field(default=None, init=False)
    """Its current position in the grammar."""
    awaits_mask: bool = field(default=False, init=False)
    """Whether another thread is computing its next token mask. It skips steps until then."""
    slow_grammar: bool = field(default=False, init=False)
    """Whether its last token mask took so long that steps do not wait for the next."""

    @property
    def prompts(self) -> list[np.ndarray]:
        """The prompt of each row."""
        return [self.prompt] if self.unconditional is None else [self.prompt, self.unconditional]

    @property
    def caller(self) -> Caller:
        """Callers share the rows fairly, and never share cached prefixes or the suffix index."""
        return self.client, self.options.cache_salt or ""

    @property
    def shares_cache(self) -> bool:
        """A prompt that is scored must be computed in full, so it reuses no cached prefix."""
        return self.options.reuse_cache and self.options.prompt_logprobs is None

    def start_from(self, reply: list[int]) -> None:
        """Makes new rows, which hold the prompts and this much of the reply."""
        self.rows = [Row(prompt.tolist() + reply) for prompt in self.prompts]
        self.reply_len, self.steps = len(reply), self.steps if reply else 0
        self.in_flight, self.prefilled, self.has_draft_states, self.saved_state = (
            0,
            False,
            False,
            None,
        )
