# The paper's recipe on a 30M-parameter storyteller, for one accelerator: 0.66B tokens, then 1B.
model: {vocab_size: 4096, width: 384, layers: 18, heads: 6, kv_heads: 2, mlp_width: 1024, context_len: 512}
drafter: {draft_len: 6}
data: {train: "hf:roneneldan/TinyStories", seq_len: 512, held_out: 256}
stages:
  ar:
    steps: 10000
    batch_size: 128
    learning_rate: 3.0e-4
    warmup_steps: 1000
    weight_decay: 0.1
    loss: {ar: 1}
  tidar:
    steps: 30000
    batch_size: 64
    learning_rate: 5.0e-5
    warmup_steps: 500
    clip_norm: 0.5
    loss: {ar: 1, diffusion: 1}
eval: {every: 1000, prompts: 128, batch_size: 64}
checkpoint_every: 1000
