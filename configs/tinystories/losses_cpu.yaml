base: [losses.yaml, small.yaml]
