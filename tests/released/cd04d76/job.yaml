run: {dir: run, seed: 3}
model: {layers: 1, dim: 4, heads: 2, kv_heads: 1, mlp_dim: 8, vocab_size: 257, tie_embeddings: true, compute_dtype: float32}
data:
  seq_len: 16
  sources: {notes: {path: corpus/train}}
train: {batch_size: 8, length: 8 steps}
optimizer: {lr: 3e-2, warmup: 2 steps}
checkpoint: {keep: 1, keep_every: 300 tokens, archive: {path: archive}}
log: {tensorboard: false}
