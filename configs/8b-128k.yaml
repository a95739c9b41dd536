# A long-context stage for `8b`, on 32 H100s: longstride train 8b-128k --from runs/8b --new-stage
model:
  layers: 32
  dim: 4096
  heads: 32
  kv_heads: 8
  mlp_dim: 14336
  vocab_size: 128256
  rope_theta: 500000
  rope_scaling: {factor: 16, original_length: 8192}
  max_documents: 64
  remat: auto
data:
  seq_len: 131072
  sources:
    web: {path: corpus/web/train}
train: {batch_size: 32, microbatches: 8, length: 10B tokens}
optimizer: {lr: 3e-5, warmup: 200M tokens}
mesh: {data: 1, fsdp: 4, context: 8}
checkpoint: {every: 1h}
cluster: {gpu: H100, hosts: 4, gpus_per_host: 8}
