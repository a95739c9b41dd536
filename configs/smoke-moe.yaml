# `smoke` as a mixture of experts (MoE): offline, on a CPU.
run: {dir: runs/smoke-moe}
model:
  layers: 2
  dim: 128
  heads: 4
  kv_heads: 2
  vocab_size: 320
  experts: {count: 16, active: 4, mlp_dim: 64, shared: 1}
  compute_dtype: float32
data:
  seq_len: 128
  packing: document
  sources:
    code: {path: "builtin:code", weight: 60}
    prose: {path: "builtin:prose", weight: 40}
train: {batch_size: 16, length: 200 steps}
optimizer: {lr: 4e-3, warmup: 20 steps}
checkpoint: {every: 100 steps}
eval:
  every: 100 steps
  max_tokens: 16K
  sets:
    code: {path: "builtin:code-validation"}
    prose: {path: "builtin:prose-validation"}
log: {every: 2s}
