# The drafter that ships for SmolLM2-135M-Instruct. Give it prompts with --data.train FILE.
base: ../pointer.yaml
drafter: {head_width: 1536}
data: {seq_len: 384}
answers: {count: 4000, quantize: int8, state_budget_gb: 12}
stages.draft: {steps: 6000, warmup_steps: 40}
checkpoint_every: 1000
