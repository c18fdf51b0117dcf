"""Makes GGUF files as other converters write them."""

import gguf

from tidar_jax.checkpoints.gguf import gguf_file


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
