# The small storyteller as a mixture of experts. Its MLPs have four times the weights, for the same arithmetic.
base: cpu.yaml
model: {experts: 8, experts_per_token: 2, mlp_width: 256}
# New routers need a stronger balancing loss than pretrained ones.
stages.ar.loss.balance: 0.01
stages.tidar.loss.balance: 0.01
