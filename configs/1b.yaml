# 1.2B parameters on 8 H100s. It also fits on one, with train.microbatches=32.
model:
  layers: 16
  dim: 2048
  heads: 16
  kv_heads: 8
  mlp_dim: 8192
  vocab_size: 49152
  rope_theta: 500000
  remat: auto
data:
  seq_len: 4096
  sources:
    web: {path: corpus/web/train}
train: {batch_size: 256, microbatches: 4, length: 30B tokens}
optimizer: {lr: 1e-3, schedule: wsd, warmup: 1B tokens, final_lr_ratio: 0}
checkpoint: {every: 30min}
cluster: {gpu: H100, hosts: 1, gpus_per_host: 8}
