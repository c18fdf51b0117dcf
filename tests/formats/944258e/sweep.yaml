base: smoke
model: {"vocab_size": 272, "width": 8, "heads": 2, "kv_heads": 1, "mlp_width": 16, "layers": 1}
data: {seq_len: 32, valid: "builtin:stories"}
eval: {documents: 2, prompts: 0}
stages: {ar: {steps: 4}, tidar: {steps: 4}}
checkpoint_every: 2
sweep:
  grid: {stages.tidar.learning_rate: [1e-2, 1e-3, 1e-4], remat: [no]}
