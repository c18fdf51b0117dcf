format_version: 1
recipe: drafter
seed: 0
dtype: null
model:
  pretrained: export
  tokenizer: null
  vocab_size: 2048
  width: 192
  layers: 4
  heads: 6
  kv_heads: 2
  mlp_width: 512
  context_len: 1024
  tied_embeddings: true
drafter:
  draft_len: 4
  layers: 8
  adapter_rank: 16
  head_width: 16
  shortlist_size: 24
  copy_match: 3
  start: null
data:
  train:
  - source: chats.jsonl
    subset: null
    split: train
    column: null
    weight: 1.0
  seq_len: 80
  max_tokens: null
  valid: null
  held_out: 0
answers:
  count: 3
  max_new_tokens: 8
  temperature: 0.0
  sampled_share: 1.0
  quantize: null
  given: null
  store_states: true
  state_budget_gb: 8.0
mesh:
  fsdp: 1
  tensor: 1
optimizer:
  name: adamw
  beta1: 0.9
  beta2: null
  epsilon: 1.0e-08
stages:
  draft:
    steps: 4
    loss:
      ar: 0.0
      diffusion: 0.0
      kl_forward: 0.0
      kl_reverse: 0.0
      greedy: 1.0
      greedy_prefix: 0.0
      distill: 0.0
      top_k: 0.0
      greedy_temperature: 0.5
      distill_temperature: 2.0
      top_k_tokens: 8
      slot_decay: 0.7
    data:
      train: null
      seq_len: null
      max_tokens: null
    batch_size: 4
    microbatches: 1
    draft_len: null
    reveal: 0.0
    blocks: 16
    learning_rate: 0.002
    schedule: cosine
    warmup_steps: 0
    final_rate_fraction: 0.02
    weight_decay: 0.01
    clip_norm: 1.0
eval:
  every: null
  documents: 256
  prompts: 64
  prompt_len: 16
  max_new_tokens: 64
  temperature: 0.0
  batch_size: 16
remat: false
loss_chunk: 1024
max_skipped_steps: 10
log_every: 1
tensorboard: false
wandb: null
profile_steps: 0
checkpoint_dir: null
checkpoint_every: 2
keep_checkpoints: 3
keep_every: null
