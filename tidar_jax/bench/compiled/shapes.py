"""The sizes of some published models, for `--shape`. Settings that cost nothing are left out."""

from collections.abc import Container
from typing import Any

from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layer import (
    Attention,
    Experts,
    GatedDeltaNet,
    LayerSpec,
    Mamba2,
    ShortConvolution,
)
from tidar_jax.model.parts.part import Mixer

_QWEN3: dict[str, Any] = {
    "vocab_size": 151936,
    "heads": 32,
    "head_dim": 128,
    "context_len": 40960,
    "tied_embeddings": False,
    "query_key_norm": True,
    "end_tokens": (151645,),
}


def _hybrid(layers: int, recurrent: Mixer, attention: Mixer, at: Container[int]) -> dict[str, Any]:
    specs = tuple(LayerSpec(attention if index in at else recurrent) for index in range(layers))
    return {"layers": layers, "layer_specs": specs}


SHAPES = {
    "qwen3-8b": BackboneConfig(width=4096, layers=36, kv_heads=8, mlp_width=12288, **_QWEN3),
    "qwen3-30b-a3b": BackboneConfig(
        width=2048,
        layers=48,
        kv_heads=4,
        mlp_width=6144,
        layer_specs=(LayerSpec(feed_forward=Experts(128, 8, 768)),) * 48,
        **_QWEN3,
    ),
    "qwen3.5-9b": BackboneConfig(
        vocab_size=248320,
        width=4096,
        heads=16,
        kv_heads=4,
        head_dim=256,
        mlp_width=12288,
        context_len=262144,
        tied_embeddings=False,
        query_key_norm=True,
        end_tokens=(248044,),
        unrotated=192,
        **_hybrid(
            32,
            GatedDeltaNet(heads=32, key_heads=16, key_dim=128, value_dim=128),
            Attention(gated=True),
            at=range(3, 32, 4),
        ),
    ),
    "granite-4.0-h-micro": BackboneConfig(
        vocab_size=100352,
        width=2048,
        heads=32,
        kv_heads=8,
        head_dim=64,
        mlp_width=8192,
        context_len=131072,
        end_tokens=(100257,),
        embedding_scale=12.0,
        query_scale=0.125,
        residual_scale=0.22,
        logit_scale=0.125,
        **_hybrid(
            40,
            Mamba2(heads=64, key_heads=1, key_dim=128, value_dim=64),
            Attention(rotary=False),
            at=range(5, 40, 10),
        ),
    ),
    "lfm2-1.2b": BackboneConfig(
        vocab_size=65536,
        width=2048,
        heads=32,
        kv_heads=8,
        head_dim=64,
        mlp_width=8192,
        context_len=128000,
        query_key_norm=True,
        end_tokens=(7,),
        **_hybrid(16, ShortConvolution(), Attention(), at=(2, 5, 8, 10, 12, 14)),
    ),
}
