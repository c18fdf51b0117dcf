"""The keys that llama.cpp's and vLLM's servers add to OpenAI's requests, and that we do not use.

`decoding_fields` has those that we do. A sampler's switch is unsupported unless it is off, so the
keys that only tune that sampler are harmless.
"""

from typing import Any

HARMLESS: tuple[str, ...] = (
    # llama.cpp: scheduling, caching and progress reports
    *("id_slot", "slot_id", "n_cache_reuse", "n_keep", "n_discard", "backend_sampling"),
    *("timings_per_token", "return_progress", "sse_ping_interval", "verbose"),
    # llama.cpp: drafting, which never changes the text
    *("speculative.n_min", "speculative.n_max", "speculative.p_min", "speculative.type"),
    # llama.cpp: the settings of samplers that are off
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "adaptive_decay"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("grammar_triggers", "preserved_tokens", "reasoning_budget_message"),
    # Ollama and LiteLLM
    *("keep_alive", "no-log"),
    # vLLM
    *("request_id", "session_id", "priority", "guided_decoding_backend", "truncation_side"),
    *("length_penalty", "early_stopping"),  # for beam search
    *("spaces_between_special_tokens", "mm_processor_kwargs", "media_io_kwargs"),
)
UNSUPPORTED: dict[str, list[Any]] = {
    # llama.cpp
    "typical_p": [1],
    "typical": [1],
    "tfs_z": [1],
    "top_a": [0],
    "top_n_sigma": [-1, 0],
    "xtc_probability": [0],
    "dry_multiplier": [0],
    "dynatemp_range": [0],
    "adaptive_target": [-1],
    "mirostat": [0],
    "mirostat_mode": [0],
    "min_keep": [0, 1],
    "n_probs": [0],
    "post_sampling_probs": [False],
    "return_tokens": [False],
    "response_fields": [[]],
    "n_indent": [0],
    "t_max_predict_ms": [0, -1],
    "lora": [[]],
    "grammar_lazy": [False],
    "reasoning_format": ["auto", "deepseek"],
    "reasoning_budget_tokens": [-1],
    "thinking_budget_tokens": [-1],
    "parse_tool_calls": [True],
    # vLLM
    "use_beam_search": [False],
    "stop_token_ids": [[]],
    "include_stop_str_in_output": [False],
    "skip_special_tokens": [True],
    "truncate_prompt_tokens": [],
    "allowed_token_ids": [[]],
    "bad_words": [[]],
    "logprob_token_ids": [[]],
    "logits_processors": [[]],
    "repetition_detection": [],
    "thinking_token_budget": [-1],
    "include_reasoning": [True],
    "watermarking": [False],
    "documents": [[]],
    "chat_template": [""],
    "prompt_embeds": [],
    "structural_tag": [],
    "guided_whitespace_pattern": [""],
    "return_token_ids": [False],
    "return_tokens_as_token_ids": [False],
    "return_prompt_text": [False],
    "kv_transfer_params": [{}],
    "vllm_xargs": [{}],
}
