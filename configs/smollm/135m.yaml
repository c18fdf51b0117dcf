# Converts SmolLM-135M with the joint recipe, on 329M tokens of FineWeb-Edu.
model: {pretrained: HuggingFaceTB/SmolLM-135M}
drafter: {draft_len: 8}
data:
  train: {source: "hf:HuggingFaceFW/fineweb-edu", subset: sample-10BT}
  seq_len: 2048
  max_tokens: 330000000
  held_out: 256
stages:
  tidar:
    steps: 10040
    batch_size: 16
    learning_rate: 5.0e-5
    warmup_steps: 1000
    clip_norm: 0.5
    loss: {ar: 1, diffusion: 1, greedy: 3}
eval: {every: 1000, prompt_len: 32}
remat: true
