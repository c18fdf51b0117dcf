# The drafter that ships for SmolLM2-1.7B-Instruct. Give it prompts with --data.train FILE.
base: ../pointer.yaml
model: {pretrained: HuggingFaceTB/SmolLM2-1.7B-Instruct}
drafter: {head_width: 512}
data: {seq_len: 384}
answers: {count: 1000, quantize: int4, state_budget_gb: 10}
stages.draft: {steps: 2200, warmup_steps: 40, learning_rate: 1.0e-3}
checkpoint_every: 400
