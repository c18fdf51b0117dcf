# The drafter that ships in the package. Give it prompts with --data.train FILE.
base: ../drafter.yaml
drafter: {adapter_rank: 24, head_width: 1536}
data: {seq_len: 512}
answers: {count: 4800, temperature: 0.7, sampled_share: 0.25, state_budget_gb: 12}
stages.draft: {steps: 5000, blocks: 24, warmup_steps: 50}
checkpoint_every: 500
