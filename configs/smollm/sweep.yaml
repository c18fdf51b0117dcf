# A sweep of the learning rate, the paper's alpha and forward KL on SmolLM-135M, 100M tokens each.
# ar is alpha / (1 + alpha), and diffusion is 1 / (1 + alpha).
base: 135m.yaml
drafter: {draft_len: 5}
data:
  train:
    - {source: "hf:HuggingFaceFW/fineweb-edu", subset: sample-10BT, weight: 67}
    - {source: "hf:HuggingFaceTB/smollm-corpus", subset: cosmopedia-v2, weight: 17}
    - {source: "hf:open-web-math/open-web-math", weight: 11}
    - {source: "hf:codeparrot/codeparrot-clean", column: content, weight: 4}
    - {source: "hf:HuggingFaceH4/ultrachat_200k", split: train_sft, weight: 1}
  max_tokens: 101000000
stages.tidar: {steps: 3052, warmup_steps: 300, loss: {greedy: 0}}
eval: {every: 500}
sweep:
  variants:
    alpha_1: {stages.tidar: {learning_rate: 1.0e-4, loss: {ar: 0.5, diffusion: 0.5}}}
    alpha_0.7: {stages.tidar: {learning_rate: 5.0e-5, loss: {ar: 0.412, diffusion: 0.588, kl_forward: 0.1}}}
    alpha_0.3: {stages.tidar: {learning_rate: 3.0e-5, loss: {ar: 0.231, diffusion: 0.769, kl_forward: 0.5}}}
    alpha_0.5: {stages.tidar: {learning_rate: 1.0e-5, loss: {ar: 0.333, diffusion: 0.667, kl_forward: 0.2}}}
