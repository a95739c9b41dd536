# SmolLM2-135M's shape, for one GPU. Point data.sources at a corpus: longstride data prepare --help
model:
  layers: 30
  dim: 576
  heads: 9
  kv_heads: 3
  mlp_dim: 1536
  vocab_size: 49152
  tie_embeddings: true
  rope_theta: 100000
  remat: auto
data:
  seq_len: 2048
  sources:
    web: {path: corpus/web/train}
train: {batch_size: 256, microbatches: 8, length: 3B tokens}
optimizer: {lr: 2e-3, schedule: wsd, warmup: 100M tokens, final_lr_ratio: 0}
checkpoint: {every: 30min}
cluster: {gpu: H100, hosts: 1, gpus_per_host: 1}
