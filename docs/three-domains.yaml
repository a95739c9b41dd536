# A few minutes on a CPU, on the corpus that `python benchmarks/prepare_corpus.py corpus` builds.
run: {dir: runs/three-domains}
model: {layers: 3, dim: 128, heads: 4, kv_heads: 2, mlp_dim: 384, vocab_size: 257, compute_dtype: float32}
data:
  seq_len: 128
  sources:
    english: {path: corpus/english/train, weight: 60}
    code: {path: corpus/code/train, weight: 35}
    chinese: {path: corpus/chinese/train, weight: 5}
  phases:
    - {after: 600 steps, weights: {english: 30, code: 20, chinese: 50}}
train: {batch_size: 16, length: 1200 steps}
optimizer: {lr: 3e-3, schedule: wsd, warmup: 50 steps}
checkpoint: {every: 200 steps}
eval:
  every: 100 steps
  max_tokens: 32K
  sets:
    english: {path: corpus/english/validation}
    code: {path: corpus/code/validation}
    chinese: {path: corpus/chinese/validation}
