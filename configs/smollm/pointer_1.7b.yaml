# The drafter that ships for SmolLM2-1.7B-Instruct. Give it prompts with --data.train FILE.
base: ../pointer.yaml
model: {pretrained: HuggingFaceTB/SmolLM2-1.7B-Instruct}
drafter: {head_width: 480}  # the widest that keeps the file under 15 MB
data: {seq_len: 384}
answers: {count: 3200, quantize: int4, state_budget_gb: 25}
stages.draft: {steps: 6000, warmup_steps: 40, learning_rate: 1.0e-3}
checkpoint_every: 400
