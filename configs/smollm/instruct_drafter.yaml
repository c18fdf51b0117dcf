# The drafter that ships in the package. Give it prompts with --data.train FILE.
base: ../drafter.yaml
drafter: {adapter_rank: 24, shortlist_size: 4096}
data: {seq_len: 512}
answers: {count: 2400, temperature: 0.7, sampled_share: 0.25, state_budget_gb: 12}
stages.draft: {steps: 3000, blocks: 24, warmup_steps: 50}
checkpoint_every: 500
