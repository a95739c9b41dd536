# Qwen3-235B-A22B's shape, on 512 B200s.
model:
  layers: 94
  dim: 4096
  heads: 64
  kv_heads: 4
  head_dim: 128
  experts: {count: 128, active: 8, mlp_dim: 1536, balance_weight: 1e-3}
  vocab_size: 151936
  qk_norm: true
  rope_theta: 1000000
  norm_eps: 1e-6
  z_loss: 1e-4
  remat: auto
data:
  seq_len: 4096
  sources:
    web: {path: corpus/web/train}
train: {batch_size: 4096, length: 4T tokens}
optimizer: {lr: 2e-4, warmup: 30B tokens, reduce_dtype: mixed}
mesh: {data: 1, fsdp: 64, expert: 8}
checkpoint: {every: 1h}
cluster: {gpu: B200, hosts: 64, gpus_per_host: 8}
