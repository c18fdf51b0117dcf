# The drafter that ships for SmolLM2-1.7B-Instruct. Give it prompts with --data.train FILE.
base: ../drafter.yaml
model: {pretrained: HuggingFaceTB/SmolLM2-1.7B-Instruct}
drafter: {layers: 2, head_width: 768, adapter_rank: 32}
data: {seq_len: 232}
answers: {count: 1000, temperature: 0.7, sampled_share: 0.25, quantize: int4}
stages.draft: {steps: 800, blocks: 24, warmup_steps: 40, learning_rate: 1.5e-3}
checkpoint_every: 100
