# A sweep: cross-entropy alone against two KL losses, from one AR checkpoint.
base: full.yaml
sweep:
  variants:
    stable: {}
    kl_only: {stages.tidar.loss: {ar: 0.2, diffusion: 0, kl_forward: 0.5, greedy: 0.3}}
    kl_keep: {stages.tidar.loss: {kl_forward: 0.1, greedy: 0.3}}
