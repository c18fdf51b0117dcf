# Converts SmolLM-360M as 135m.yaml does SmolLM-135M, with twice the batch.
base: 135m.yaml
model: {pretrained: HuggingFaceTB/SmolLM-360M}
data: {max_tokens: 660000000}
stages.tidar.batch_size: 32
