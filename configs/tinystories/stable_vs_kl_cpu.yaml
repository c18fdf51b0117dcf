base: [stable_vs_kl.yaml, small.yaml]
