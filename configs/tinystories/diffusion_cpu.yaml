# The small storyteller for diffusion mode: longer blocks, most of them partly revealed.
base: small.yaml
drafter: {draft_len: 8}
stages.ar: {steps: 1200}
stages.tidar: {steps: 1800, blocks: null, reveal: 0.8, learning_rate: 1.2e-3}
