# The storyteller of full.yaml at 2M parameters, for two cores.
base: full.yaml
model: {vocab_size: 2048, width: 192, layers: 4, heads: 3, kv_heads: 1, mlp_width: 512, context_len: 256}
drafter: {draft_len: 4}
data: {seq_len: 256, max_tokens: 4000000, held_out: 128}
stages:
  ar: {steps: 2400, batch_size: 4, learning_rate: 2.0e-3, warmup_steps: 100, final_rate_fraction: 0.4}
  tidar:
    steps: 1000
    batch_size: 4
    blocks: 24
    learning_rate: 8.0e-4
    warmup_steps: 30
    final_rate_fraction: 0.05
    weight_decay: 0.1
    clip_norm: 1
eval: {every: 500, prompts: 64, batch_size: 16}
checkpoint_every: 500
