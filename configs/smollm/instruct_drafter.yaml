# Adapters for SmolLM2-135M-Instruct. Give it prompts with --data.train FILE.
base: ../drafter.yaml
drafter: {layers: 8, adapter_rank: 24, head_width: 1024, copy_match: 3}
data: {seq_len: 512}
answers: {count: 2400, state_budget_gb: 12}
stages.draft: {steps: 3000, blocks: 24, warmup_steps: 50, loss: {greedy_temperature: 0.5}}
checkpoint_every: 500
