# A larger pointer drafter, for one accelerator. `tidar teach --kind pointer` builds on it there.
base: pointer.yaml
drafter: {draft_len: 6, head_width: 4096, shortlist_size: 32768}
data: {train: {source: "hf:HuggingFaceH4/ultrachat_200k", split: train_gen}, seq_len: 1024, held_out: 64}
answers: {count: 20000, max_new_tokens: 384, store_states: false}
stages.draft: {steps: 20000, batch_size: 16, blocks: 64, learning_rate: 6.0e-4, warmup_steps: 200}
eval: {every: 2000, max_new_tokens: 128}
checkpoint_every: 1000
