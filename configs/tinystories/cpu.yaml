# A 2M-parameter storyteller from scratch, on two cores. Give the stories with --data.train FILE.
model: {vocab_size: 2048, width: 192, layers: 4, heads: 3, kv_heads: 1, mlp_width: 512, context_len: 256}
# The paper has no previous-token head. Masks that train for minutes need its help.
drafter: {draft_len: 4, head_width: 256}
data: {seq_len: 256}
stages:
  ar:
    steps: 2400
    batch_size: 4
    learning_rate: 2.0e-3
    warmup_steps: 100
    final_rate_fraction: 0.4
    weight_decay: 0.1
    loss: {ar: 1}
  tidar:
    steps: 1000
    batch_size: 4
    blocks: 24
    learning_rate: 8.0e-4
    warmup_steps: 30
    final_rate_fraction: 0.05
    weight_decay: 0.1
    loss: {ar: 1, diffusion: 0.2, greedy: 0.3, greedy_temperature: 0.5}
