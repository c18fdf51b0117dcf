{
  "base": "smoke",
  "model": {
    "vocab_size": 272,
    "width": 16,
    "heads": 2,
    "kv_heads": 1,
    "mlp_width": 16
  },
  "data": {
    "seq_len": 32,
    "valid": "builtin:stories"
  },
  "eval": {
    "documents": 2,
    "prompts": 2,
    "max_new_tokens": 4
  },
  "stages.ar.steps": 0,
  "stages.tidar": {
    "steps": 400,
    "learning_rate": 0.02
  },
  "log_every": 200,
  "checkpoint_every": 400
}
