# The paper's larger model: Qwen3-8B on 150B tokens, for eight 80 GB devices.
base: 1.5b.yaml
model: {pretrained: Qwen/Qwen3-8B-Base}
data: {max_tokens: 151000000000}
stages.tidar: {steps: 72000, microbatches: 32, warmup_steps: 720}
