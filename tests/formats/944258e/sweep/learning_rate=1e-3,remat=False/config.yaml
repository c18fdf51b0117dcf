format_version: 1
recipe: joint
seed: 0
dtype: float32
model:
  pretrained: null
  tokenizer: null
  vocab_size: 272
  width: 8
  layers: 1
  heads: 2
  kv_heads: 1
  mlp_width: 16
  context_len: 512
drafter:
  draft_len: 4
  layers: null
  adapter_rank: 0
  head_width: 0
  shortlist_size: 0
  copy_match: 0
data:
  train:
  - source: builtin:stories
    subset: null
    split: train
    column: null
    weight: 1.0
  seq_len: 32
  max_tokens: null
  valid:
  - source: builtin:stories
    subset: null
    split: train
    column: null
    weight: 1.0
  held_out: 0
answers:
  count: 1000
  max_new_tokens: 128
  temperature: 0.0
  sampled_share: 1.0
  state_budget_gb: 8.0
mesh:
  fsdp: 1
  tensor: 1
stages:
  ar:
    steps: 4
    loss:
      ar: 1.0
      diffusion: 0.0
      kl_forward: 0.0
      kl_reverse: 0.0
      greedy: 0.0
      greedy_prefix: 0.0
      distill: 0.0
      top_k: 0.0
      greedy_temperature: 0.0
      distill_temperature: 2.0
      top_k_tokens: 8
      slot_decay: 1.0
    data:
      train: null
      seq_len: null
      max_tokens: null
    batch_size: 8
    microbatches: 1
    draft_len: null
    reveal: 0.0
    blocks: null
    learning_rate: 0.005
    schedule: cosine
    warmup_steps: 2
    final_rate_fraction: 0.1
    weight_decay: 0.01
    clip_norm: 1.0
  tidar:
    steps: 4
    loss:
      ar: 0.5
      diffusion: 0.5
      kl_forward: 0.0
      kl_reverse: 0.0
      greedy: 0.0
      greedy_prefix: 0.0
      distill: 0.0
      top_k: 0.0
      greedy_temperature: 0.0
      distill_temperature: 2.0
      top_k_tokens: 8
      slot_decay: 1.0
    data:
      train: null
      seq_len: null
      max_tokens: null
    batch_size: 8
    microbatches: 1
    draft_len: null
    reveal: 0.25
    blocks: null
    learning_rate: 0.001
    schedule: cosine
    warmup_steps: 2
    final_rate_fraction: 0.1
    weight_decay: 0.01
    clip_norm: 1.0
eval:
  every: null
  documents: 2
  prompts: 0
  prompt_len: 16
  max_new_tokens: 64
  batch_size: 16
remat: false
loss_chunk: 1024
max_skipped_steps: 10
log_every: 1
tensorboard: false
profile_steps: 0
checkpoint_dir: null
checkpoint_every: 2
keep_checkpoints: 3
keep_every: null
