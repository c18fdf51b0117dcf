# A tiny model through both stages in seconds, to check an installation.
dtype: float32
model: {vocab_size: 512, width: 64, layers: 2, heads: 4, kv_heads: 2, mlp_width: 128, context_len: 512}
data: {train: "builtin:stories", seq_len: 64}
stages:
  ar:
    steps: 30
    learning_rate: 5.0e-3
    warmup_steps: 2
    loss: {ar: 1}
  tidar:
    steps: 30
    learning_rate: 3.0e-3
    warmup_steps: 2
    reveal: 0.25
    loss: {ar: 0.5, diffusion: 0.5}
log_every: 1
checkpoint_every: 10
