# Teaches a frozen model to draft. Give prompts with --data.train FILE, or the model writes its own.
recipe: drafter
model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}
drafter:
  draft_len: 4
  layers: 8
  adapter_rank: 16
  head_width: 1024
  shortlist_size: 8192
  copy_match: 3
data: {seq_len: 288}
answers: {count: 1000, max_new_tokens: 128}
stages:
  draft:
    steps: 1300
    batch_size: 4
    blocks: 16
    learning_rate: 2.0e-3
    warmup_steps: 20
    final_rate_fraction: 0.02
    loss: {greedy: 1, greedy_temperature: 0.5, slot_decay: 0.7}
checkpoint_every: 200
