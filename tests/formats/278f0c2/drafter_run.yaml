{
  "base": "drafter",
  "model.pretrained": "export",
  "drafter": {
    "layers": 1,
    "adapter_rank": 2,
    "head_width": 16,
    "shortlist_size": 48
  },
  "data.seq_len": 32,
  "answers": {
    "count": 8,
    "max_new_tokens": 16
  },
  "stages.draft": {
    "steps": 100,
    "blocks": 4,
    "learning_rate": 0.02
  },
  "log_every": 50
}
