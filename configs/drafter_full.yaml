# The drafter recipe for one accelerator, and for any supported model: --model.pretrained NAME.
# `tidar teach` builds on it there.
base: drafter.yaml
drafter: {draft_len: 8, layers: 8, adapter_rank: 32, shortlist_size: 32768}
data: {train: {source: "hf:HuggingFaceH4/ultrachat_200k", split: train_gen}, seq_len: 1024, held_out: 64}
answers: {count: 20000, max_new_tokens: 384, state_budget_gb: 200}
stages.draft: {steps: 20000, batch_size: 16, blocks: 64, learning_rate: 1.0e-3, warmup_steps: 200}
eval: {every: 2000, max_new_tokens: 128}
checkpoint_every: 1000
