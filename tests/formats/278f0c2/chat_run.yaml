{
  "base": "smoke",
  "model": {
    "vocab_size": 272,
    "width": 8,
    "heads": 2,
    "kv_heads": 1,
    "mlp_width": 16,
    "layers": 1
  },
  "data": {
    "train": "chats.jsonl",
    "seq_len": 64
  },
  "stages.ar.steps": 6,
  "stages.tidar.steps": 0,
  "checkpoint_every": 2
}
