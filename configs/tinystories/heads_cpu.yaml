# The sweep of attention heads, at a quarter of the full sweep's widths.
base: [heads.yaml, small.yaml]
model: {width: 144, mlp_width: 432}
sweep.variants.narrow.model: {width: 48, mlp_width: 144}
