"""A tokenizer with its chat template, read from and saved to Hugging Face's files."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import tokenizers

from tidar_jax import files
from tidar_jax.errors import UsageError
from tidar_jax.text import conversation, harmony
from tidar_jax.text.chat import Chat, Messages, Rendered
from tidar_jax.text.control_tokens import ControlTokens, control_tokens
from tidar_jax.text.reasoning import written_reasoning
from tidar_jax.text.transcript import transcripts

END_OF_TEXT = "<|endoftext|>"
TEMPLATE_FOLDER = "additional_chat_templates"
BACKEND_SETTINGS = re.compile(r"add(ed)?_.*|.*_(file|path|class)|auto_map|legacy|from_slow|backend")
"""Settings that tell transformers how to build what `tokenizer.json` already holds."""
LONG_TEXT = 1 << 20
_ENCODING_A_LONG_TEXT = threading.Lock()


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    """The special tokens' text, by the names that templates use, such as `bos_token`."""
    today: datetime | None = None
    """Overrides the current date, for templates that render it."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The other keys of `tokenizer_config.json`, kept for export."""
    named_templates: dict[str, str] = field(default_factory=dict)
    """Its chat templates other than the default one. `tool_use` is for chats with tools."""

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Encodes raw text, with a start token if the model uses one."""
        with _taking_turns(text):
            return self.encode_all([text], add_special_tokens=add_special_tokens)[0]

    def encode_all(self, texts: list[str], *, add_special_tokens: bool = True) -> list[list[int]]:
        with _valid_unicode():
            encodings = self.backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [_without_repeated_specials(encoding) for encoding in encodings]

    def encode_with_offsets(self, text: str | Rendered) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids of raw text or a chat, with no start or end token added, and their offsets."""
        with _valid_unicode():
            if isinstance(text, Rendered):
                return self.control_tokens.encode(text, with_offsets=True)
            [encoding] = self.backend.encode_batch([text], add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def encode_rendered(self, rendered: Rendered) -> list[int]:
        """A chat's ids. Its only control tokens are those that the template wrote."""
        with _valid_unicode(), _taking_turns(rendered.text):
            return self.control_tokens.encode(rendered, with_offsets=False)[0]

    def encode_chat(self, messages: Messages, **options: Any) -> list[int]:
        """The prompt for the chat's next reply. It takes the options of `chat_prompt`."""
        return self.encode_rendered(self.chat_prompt(messages, **options))

    def encode_reply(
        self, template: str, prompt_end: str, reasoning: str, answer: str
    ) -> list[int]:
        """A reply's ids as the model generates them after a chat's prompt, without an end token."""
        messages = [("", answer)]
        if harmony.is_in(template):
            messages = harmony.messages_of(reasoning, answer)
        elif reasoning:
            messages = [("", written_reasoning(template, prompt_end, reasoning) + answer.lstrip())]
        ids = []
        for markers, text in messages:
            ids += self.encode(markers, add_special_tokens=False)
            ids += self.encode_rendered(self.control_tokens.as_reply(text))
        return ids

    def chat_prompt(
        self,
        messages: Messages,
        *,
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> Rendered:
        def prompt(template: str, given: Chat) -> list[Rendered]:
            return [Rendered(conversation.prompt_text(template, given, continue_final_message))]

        return self._render(prompt, messages, tools, variables or {})[0]

    def render_chat(self, messages: Messages, **options: Any) -> str:
        """The prompt as text, for display. `encode` would turn markers in messages into tokens."""
        return self.chat_prompt(messages, **options).text

    def transcripts(self, messages: Messages, tools: list[dict[str, Any]] | None) -> list[Rendered]:
        """Renders a chat for training: one or more texts, with the positions of the replies."""
        return self._render(transcripts, messages, tools, {})

    def _render(
        self,
        render: Callable[[str, Chat], list[Rendered]],
        messages: Messages,
        tools: list[dict[str, Any]] | None,
        variables: Mapping[str, Any],
    ) -> list[Rendered]:
        if (template := self.template_for(tools)) is None:
            raise UsageError("this model has no chat template; give the prompt as raw text")
        built_in = self.special_tokens | {"strftime_now": (self.today or datetime.now()).strftime}
        return self.control_tokens.render(
            Chat(conversation.plain_turns(messages), tools or None, variables),
            lambda given: render(
                template, given._replace(variables={**built_in, **given.variables})
            ),
        )

    @property
    def control_tokens(self) -> ControlTokens:
        templates = filter(None, [self.chat_template, *self.named_templates.values()])
        return control_tokens(self.backend, tuple(templates), tuple(self.special_tokens.values()))

    def template_for(self, tools: Sequence[Any] | None) -> str | None:
        """The chat template that transformers would choose for a chat with these tools."""
        return (self.named_templates.get("tool_use") if tools else None) or self.chat_template

    def decode(self, token_ids: Sequence[int], *, special_tokens: bool = False) -> str:
        return self.backend.decode(list(token_ids), skip_special_tokens=not special_tokens)

    def decode_continuation(self, token_ids: Sequence[int], *, special_tokens: bool = False) -> str:
        """Decodes tokens as if after other text, since SentencePiece drops a leading space."""
        before = self.decode(self.prefix_tokens, special_tokens=special_tokens)
        whole = self.decode([*self.prefix_tokens, *token_ids], special_tokens=special_tokens)
        return whole[len(before) :]

    def decode_with(self, token_ids: Sequence[int], kept: Collection[str]) -> str:
        """Decodes without special tokens, except for those in `kept`."""
        if not kept:
            return self.decode(token_ids)
        shown = [t for t in token_ids if t not in self._special or self._special[t] in kept]
        return self.decode(shown, special_tokens=True)

    @property
    def eos_token_id(self) -> int | None:
        return self.backend.token_to_id(self.special_tokens.get("eos_token", ""))

    @functools.cached_property
    def prefix_tokens(self) -> list[int]:
        return self.encode("a", add_special_tokens=False)

    @functools.cached_property
    def _special(self) -> dict[int, str]:
        added = self.backend.get_added_tokens_decoder()
        return {at: token.content for at, token in added.items() if token.special}

    def save(self, folder: Path) -> None:
        # Without a class, transformers would rebuild the tokenizer that the model type suggests.
        settings = {**self.settings, "tokenizer_class": "PreTrainedTokenizerFast"}
        settings |= self.special_tokens
        if self.named_templates:
            templates = {"default": self.chat_template, **self.named_templates}
            settings["chat_template"] = [
                {"name": name, "template": text} for name, text in templates.items() if text
            ]
        elif self.chat_template:
            settings["chat_template"] = self.chat_template
        files.write_json(folder / "tokenizer_config.json", settings)
        with files.replacing(folder / "tokenizer.json") as partial:
            self.backend.save(str(partial))


def _without_repeated_specials(encoding: tokenizers.Encoding) -> list[int]:
    """The ids, without an added start or end token that the text already contains."""
    ids, added = encoding.ids, encoding.special_tokens_mask
    start = added[:2] == [1, 0] and ids[0] == ids[1]
    end = added[-2:] == [0, 1] and ids[-1] == ids[-2]
    return ids[start : len(ids) - end]


def _taking_turns(text: str) -> contextlib.AbstractContextManager[Any]:
    """Encoding takes about 100 bytes for each character, so a server's threads must not all encode
    a long text at once."""
    return _ENCODING_A_LONG_TEXT if len(text) > LONG_TEXT else contextlib.nullcontext()


@contextlib.contextmanager
def _valid_unicode() -> Iterator[None]:
    try:
        yield
    except (TypeError, UnicodeError):
        raise UsageError("the text is not valid Unicode: it has a lone surrogate") from None


def read_tokenizer(folder: Path, base: Tokenizer | None = None) -> Tokenizer | None:
    """Reads a folder's tokenizer. Anything that the folder lacks is taken from `base`."""
    path = folder / "tokenizer.json"
    if not (path.exists() or base):
        return None
    text = base.backend.to_str() if base and not path.exists() else files.read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises a bare Exception
        raise UsageError(f"{path} is not a tokenizer: {error}") from None
    backend.no_truncation()
    backend.no_padding()

    settings = files.read_json(folder / "tokenizer_config.json", optional=True)
    # As in transformers, `added_tokens_decoder` supersedes special_tokens_map.json.
    if "added_tokens_decoder" in settings:
        added = settings["added_tokens_decoder"]
        backend.add_tokens([tokenizers.AddedToken(**added[key]) for key in sorted(added, key=int)])
    else:
        settings |= files.read_json(folder / "special_tokens_map.json", optional=True)
    templates = _read_templates(folder, settings.pop("chat_template", None))
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    rest = {key: value for key, value in settings.items() if not BACKEND_SETTINGS.fullmatch(key)}
    default = templates.pop("default", None)
    if base:
        special_tokens, rest = base.special_tokens | special_tokens, base.settings | rest
        if default is None:
            default, templates = base.chat_template, base.named_templates | templates
    return Tokenizer(backend, default, special_tokens, settings=rest, named_templates=templates)


def _read_templates(folder: Path, in_config: Any) -> dict[str, str]:
    """The chat templates by name. Template files replace those in `tokenizer_config.json`."""
    paths = {path.stem: path for path in sorted((folder / TEMPLATE_FOLDER).glob("*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        paths["default"] = default
    from_files = {name: files.read_text(path) for name, path in paths.items()}
    # A multimodal checkpoint may keep its template only with its processor.
    in_config = in_config or files.read_json(folder / "chat_template.json", optional=True).get(
        "chat_template"
    )
    if "default" in from_files or not in_config:
        return from_files
    entries = (
        [{"name": "default", "template": in_config}] if isinstance(in_config, str) else in_config
    )
    try:
        return {entry["name"]: entry["template"] for entry in entries} | from_files
    except (KeyError, TypeError):
        raise UsageError(
            f"{folder / 'tokenizer_config.json'}: chat_template must be text, or a list of objects "
            "with a name and a template"
        ) from None


def train_tokenizer(documents: Iterable[str], vocab_size: int) -> Tokenizer:
    """Trains a byte-level BPE, which can encode any text. Token 0 ends a document."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(documents, trainer)
    return Tokenizer(backend, special_tokens={"eos_token": END_OF_TEXT})
