# A 2M-parameter storyteller from scratch, on two cores. Give the stories with --data.train FILE.
model: {vocab_size: 2048, width: 192, layers: 4, heads: 3, kv_heads: 1, mlp_width: 512}
data: {seq_len: 128}
stages:
  ar:
    steps: 1500
    batch_size: 16
    learning_rate: 2.0e-3
    warmup_steps: 100
    final_rate_fraction: 0.5
    weight_decay: 0.1
    loss: {ar: 1}
  tidar:
    steps: 1000
    batch_size: 16
    learning_rate: 1.0e-3
    warmup_steps: 30
    weight_decay: 0.1
    loss: {ar: 1, diffusion: 0.5, greedy: 0.5, greedy_temperature: 0.5, slot_decay: 0.8}
