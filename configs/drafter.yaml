# Teaches a frozen model to draft. Give prompts with --data.train FILE, or the model generates them.
# Its `drafter`, `answers` and stage are also the defaults of any config of this recipe, and of `tidar teach --kind adapters`.
recipe: drafter
model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}
drafter:
  draft_len: 4
  layers: auto
  adapter_rank: 16
  head_width: auto
  shortlist_size: 4096
  copy_match: 2
data: {seq_len: 288}
answers: {count: 1000, max_new_tokens: 128, temperature: 0.7, sampled_share: 0.25}
stages:
  draft:
    steps: 1300
    batch_size: 4
    blocks: 32
    learning_rate: 2.0e-3
    warmup_steps: 10
    final_rate_fraction: 0.02
    loss: {greedy: 1, greedy_temperature: 1, slot_decay: 0.7}
checkpoint_every: 200
