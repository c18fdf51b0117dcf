{
  "recipe": "drafter",
  "model": {
    "pretrained": "export"
  },
  "stages": {
    "a": {
      "steps": 50
    },
    "b": {
      "steps": 5
    },
    "c": {
      "steps": 5,
      "loss": {
        "greedy": 1
      }
    }
  }
}
