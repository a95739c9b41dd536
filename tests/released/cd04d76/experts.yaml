extends: job.yaml
run: {dir: experts}
model: {experts: {count: 4, active: 2, mlp_dim: 4, shared: 1}}
checkpoint: {keep_every: 0, archive: null}
