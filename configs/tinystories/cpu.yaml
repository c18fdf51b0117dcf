# The small storyteller, tuned to draft well after minutes of training.
base: small.yaml
# The paper has no previous-token head.
drafter: {head_width: 256}
stages.tidar.loss: {diffusion: 0.2, greedy: 0.3, greedy_temperature: 0.5}
