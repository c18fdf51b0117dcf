"""llama.cpp as a peer: the same weights in a GGUF file, decoded greedily through its C API."""

import os
from collections.abc import Iterator
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from flax import traverse_util

from tidar_jax.checkpoints.huggingface import tensor_table
from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.errors import UsageError
from tidar_jax.kernels import native

PROMPT_CHUNK = 512
_SILENT = llama_cpp.llama_log_callback(lambda *_: None)


class LlamaCpp:
    def __init__(self, stored: StoredModel, kind: str, path: Path, context_len: int) -> None:
        """`kind` is F16 or Q8_0. The file is written to `path`."""
        write_gguf(stored, gguf.GGMLQuantizationType[kind], path)
        llama_cpp.llama_log_set(_SILENT, None)
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(
            os.fsencode(path), llama_cpp.llama_model_default_params()
        )
        if not model:
            raise UsageError("llama.cpp could not load this model")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_batch = context_len, PROMPT_CHUNK
        settings.n_threads = settings.n_threads_batch = native.thread_count()
        self.context = llama_cpp.llama_init_from_model(model, settings)
        self.vocab_size = stored.config.vocab_size

    def tokens(self, prompt: list[int]) -> Iterator[int]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        while True:
            for start in range(0, len(prompt), PROMPT_CHUNK):
                part = prompt[start : start + PROMPT_CHUNK]
                ids = (llama_cpp.llama_token * len(part))(*part)
                if llama_cpp.llama_decode(
                    self.context, llama_cpp.llama_batch_get_one(ids, len(part))
                ):
                    raise RuntimeError("llama.cpp failed to decode")
            logits = llama_cpp.llama_get_logits_ith(self.context, -1)
            prompt = [int(np.ctypeslib.as_array(logits, (self.vocab_size,)).argmax())]
            yield prompt[0]


def write_gguf(stored: StoredModel, kind: gguf.GGMLQuantizationType, path: Path) -> None:
    """With no tokenizer, since the prompts come as ids."""
    config = stored.config
    if config.rope_scaling or config.biases or config.query_key_norm:
        raise UsageError("the llama.cpp peer takes plain Llama models only, such as SmolLM2")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context_len)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    weights = traverse_util.flatten_dict(stored.backbone, sep="/")
    for name, (ours, shape) in tensor_table(config).items():
        weight = np.asarray(weights[ours], np.float32)
        if ours.endswith(("/query", "/key")):  # it rotates neighbours, and we a head's halves
            weight = weight.reshape(-1, 2, config.head_dim // 2, shape[1]).swapaxes(1, 2)
        own = kind if len(shape) == 2 else gguf.GGMLQuantizationType.F32
        data = gguf.quants.quantize(weight.reshape(shape), own)
        writer.add_tensor(names[name.removesuffix(".weight")] + ".weight", data, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
