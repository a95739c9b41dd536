extends: job.yaml
run: {dir: stage}
data:
  seq_len: 8
  sources: {others: {path: corpus/validation, weight: 0.5}}
train: {length: 7 steps}
optimizer: {lr: 1e-2, warmup: 1 steps, schedule: linear}
checkpoint: {keep_every: 6 steps, archive: null}
