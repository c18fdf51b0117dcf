# A sweep of attention heads. Each variant has its own AR stage of 0.44B tokens, then 0.2B.
base: full.yaml
model: {vocab_size: 8192, width: 576, layers: 12, mlp_width: 1728}
stages:
  ar: {steps: 27000, batch_size: 32}
  tidar: {steps: 16000, batch_size: 24}
sweep:
  variants:
    heads_6: {model: {heads: 6, kv_heads: 6}}
    heads_18: {model: {heads: 18, kv_heads: 18}}
    heads_18_kv_6: {model: {heads: 18, kv_heads: 6}}
    narrow: {model: {heads: 6, kv_heads: 6, width: 192, mlp_width: 576}}
