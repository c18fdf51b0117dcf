# Adapters for SmolLM2-1.7B-Instruct. Give it prompts with --data.train FILE.
base: ../drafter.yaml
model: {pretrained: HuggingFaceTB/SmolLM2-1.7B-Instruct}
drafter: {layers: 2, adapter_rank: 32, head_width: 768, shortlist_size: 8192, copy_match: 3}
data: {seq_len: 232}
answers: {quantize: int4}
stages.draft: {steps: 800, blocks: 24, warmup_steps: 40, learning_rate: 1.5e-3, loss: {greedy_temperature: 0.5}}
checkpoint_every: 100
