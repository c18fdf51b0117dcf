# A sweep: the whole loss comparison, from one AR checkpoint.
base: stable_vs_kl.yaml
sweep:
  variants:
    distill: {stages.tidar.loss: {distill: 0.04, distill_temperature: 2}}
    small_ar: {stages.tidar.loss: {ar: 0.1, diffusion: 0.1, greedy: 3, distill: 1, distill_temperature: 0.7}}
    big_diffusion: {stages.tidar.loss: {diffusion: 5}}
    top_k: {stages.tidar.loss: {top_k: 0.01, top_k_tokens: 8}}
    big_top_k: {stages.tidar.loss: {top_k: 5, top_k_tokens: 4, greedy: 1}}
    greedy_prefix: {stages.tidar.loss: {greedy_prefix: 1}}
