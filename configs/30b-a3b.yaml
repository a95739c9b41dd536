# Qwen3-30B-A3B's shape, on 64 H100s.
model:
  layers: 48
  dim: 2048
  heads: 32
  kv_heads: 4
  head_dim: 128
  experts: {count: 128, active: 8, mlp_dim: 768, balance_weight: 1e-3}
  vocab_size: 151936
  qk_norm: true
  rope_theta: 1000000
  norm_eps: 1e-6
  remat: auto
data:
  seq_len: 4096
  sources:
    web: {path: corpus/web/train}
train: {batch_size: 1024, length: 600B tokens}
optimizer: {lr: 3e-4, warmup: 8B tokens}
mesh: {data: 1, fsdp: 64}
checkpoint: {every: 1h}
cluster: {gpu: H100, hosts: 8, gpus_per_host: 8}
