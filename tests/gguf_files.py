"""Makes GGUF files as other converters write them."""

import os
from pathlib import Path

import gguf
import pytest

from tidar_jax.checkpoints.gguf import gguf_file


def llama_cpp_source():
    """The folder of llama.cpp's source, which has its converter and its test vocabularies."""
    if not (folder := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("LLAMA_CPP_SOURCE is not set")
    return Path(folder)


def with_gemma4_tokenizer(metadata):
    """Turns a SentencePiece vocabulary into Gemma 4's kind, which lists its merges."""
    tokens = metadata["tokenizer.ggml.tokens"]
    pairs = ((token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token)))
    merges = [" ".join(pair) for pair in pairs if {*pair} <= {*tokens} and "<" not in pair[0]]
    changes = {"model": "gemma4", "merges": merges, "add_bos_token": False}
    return metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}


def rewritten(source, path, change):
    """`change` edits the metadata, and the tensors, each of which is its type and its bytes."""
    metadata, found = gguf_file.read(source)
    tensors = {name: (tensor.type, tensor.raw()) for name, tensor in found.items()}
    change(metadata, tensors)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    for key, value in metadata.items():
        if type(value) is int and not key.startswith("split."):
            writer.add_uint32(key, value)
        elif value != [] and not key.startswith("split."):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (kind, rows) in tensors.items():
        writer.add_tensor(name, rows, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
