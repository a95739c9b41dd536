# A second model for the CPU benchmarks, so that tuning does not suit only one: 81.8M parameters, rows of 1,024 tokens.
extends: ref-small
model: {layers: 8, dim: 768, heads: 12, kv_heads: 12, mlp_dim: 2048, vocab_size: 16384}
data: {seq_len: 1024}
train: {batch_size: 2}
optimizer: {lr: 3e-4}
