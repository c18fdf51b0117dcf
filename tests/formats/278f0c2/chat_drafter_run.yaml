{
  "base": "drafter",
  "model.pretrained": "export",
  "drafter": {
    "head_width": 16,
    "shortlist_size": 24
  },
  "data": {
    "train": "chats.jsonl",
    "seq_len": 80
  },
  "answers": {
    "count": 3,
    "max_new_tokens": 8
  },
  "stages.draft": {
    "steps": 4,
    "warmup_steps": 0
  },
  "checkpoint_every": 2,
  "log_every": 1
}
