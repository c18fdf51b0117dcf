"""Writes a model as a GGUF file that llama.cpp runs."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from flax import traverse_util

from tidar_jax.checkpoints import gguf_config
from tidar_jax.checkpoints.gguf_model import ROPE, VERSION_KEY, gguf_table, row_order
from tidar_jax.checkpoints.hf_config import EXPORT_VERSION, family_of
from tidar_jax.checkpoints.stored import DTYPES, StoredModel
from tidar_jax.kernels import native
from tidar_jax.kernels.quantized import Quantized
from tidar_jax.model.host_weights import fetch, format_of
from tidar_jax.progress import progress
from tidar_jax.text import gguf_vocabulary

TYPE_NAMES = {np.dtype(dtype).name: name for name, dtype in DTYPES.items()}
FILE_TYPES = {"Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
"""A file is labelled by its commonest format, and llama.cpp has no plain label for these."""


def write(model: StoredModel, path: Path) -> None:
    """Each matrix keeps the format that it has."""
    config, family = model.config, family_of(model.config)
    writer = gguf.GGUFWriter(path, family)
    metadata: dict[str, Any] = gguf_config.metadata_of(config, family)
    metadata |= gguf_vocabulary.metadata_of(model.tokenizer, config.vocab_size, config.end_tokens)
    metadata[VERSION_KEY] = EXPORT_VERSION
    metadata["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    ours = traverse_util.flatten_dict(model.backbone, sep="/")
    usual = statistics.mode(format_of(w) for w in ours.values() if len(w.shape) == 2)
    label = (TYPE_NAMES | FILE_TYPES).get(usual, usual)
    metadata["general.file_type"] = int(
        gguf.LlamaFileType["ALL_F32" if label == "F32" else f"MOSTLY_{label}"]
    )
    for key, value in metadata.items():
        if type(value) is int:  # llama.cpp wants these unsigned
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    tensors = {theirs: ours[name] for theirs, (name, _) in gguf_table(config).items()}
    if config.rope_scaling or config.rope_divisors:
        tensors[ROPE] = gguf_config.rope_divisors(config)
    for name, weight in tensors.items():
        format = format_of(weight) if len(weight.shape) == 2 else "float32"
        kind = gguf.GGMLQuantizationType[TYPE_NAMES.get(format, format)]
        shape = gguf.quant_shape_to_byte_shape(weight.shape, kind)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)

    def as_bytes(name: str) -> np.ndarray:
        weight = fetch(tensors[name])
        if (order := row_order(family, name, config, weight.shape[0])) is not None:
            weight = weight[order]
        if isinstance(weight, Quantized):
            return weight.to_bytes()
        return np.ascontiguousarray(weight, None if weight.ndim == 2 else "f4").view(np.uint8)

    pool = ThreadPoolExecutor(native.thread_count())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        [file] = writer.fout or []
        # Not by the writer, since NumPy would hide the cause of a full disk.
        for data in progress(pool.map(as_bytes, tensors), "Writing", len(tensors)):
            writer.write_padding(file, file.tell())
            file.write(data.data)
        writer.write_padding(file, file.tell())
    finally:
        pool.shutdown(cancel_futures=True)
        writer.close()
