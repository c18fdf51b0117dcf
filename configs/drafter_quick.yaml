# The drafter recipe, cut down to a few minutes on two cores.
base: drafter.yaml
data: {seq_len: 160}
answers: {count: 128, max_new_tokens: 80}
stages:
  draft: {steps: 200}
