# DeepSeek-V3's shape (MoE, MLA and multi-token prediction), on 2,048 H200s.
model:
  layers: 61
  dim: 7168
  heads: 128
  head_dim: 192
  rope_dim: 64
  rope_interleaved: true
  parts: {attention: latent}
  latent: {q_rank: 1536, kv_rank: 512, value_dim: 128}
  mlp_dim: 18432
  experts:
    count: 256
    active: 8
    mlp_dim: 2048
    shared: 1
    dense_layers: 3
    groups: 8
    active_groups: 4
    score: sigmoid
    scale: 2.5
    balance: bias
  mtp: {depth: 1, weight: 0.3}
  vocab_size: 129280
  norm_eps: 1e-6
  init_std: 0.006
  remat: auto
data:
  seq_len: 4096
  sources:
    web: {path: corpus/web/train}
train: {batch_size: 16384, length: 14.8T tokens}
optimizer: {lr: 2.2e-4, warmup: 100B tokens, reduce_dtype: mixed}
mesh: {data: 1, fsdp: 256, expert: 8}
checkpoint: {every: 1h}
cluster: {gpu: H200, hosts: 256, gpus_per_host: 8}
