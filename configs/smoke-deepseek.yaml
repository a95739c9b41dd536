# `smoke` with DeepSeek-V3's MLA, MoE and multi-token prediction, trained with Muon and QK-clip: offline, on a CPU.
run: {dir: runs/smoke-deepseek}
model:
  layers: 2
  dim: 128
  heads: 4
  head_dim: 48
  rope_dim: 16
  rope_interleaved: true
  parts: {attention: latent}
  latent: {q_rank: 64, kv_rank: 32, value_dim: 32}
  experts:
    count: 16
    active: 4
    mlp_dim: 64
    shared: 1
    dense_layers: 1
    groups: 4
    active_groups: 2
    score: sigmoid
    scale: 2.5
    balance: bias
    bias_rate: 0.01
  mtp: {depth: 1, weight: 0.3}
  vocab_size: 320
  norm_eps: 1e-6
  compute_dtype: float32
data:
  seq_len: 128
  packing: document
  sources:
    code: {path: "builtin:code", weight: 60}
    prose: {path: "builtin:prose", weight: 40}
train: {batch_size: 16, length: 200 steps}
optimizer: {kind: muon, lr: 8e-3, warmup: 20 steps, qk_clip: 30}
checkpoint: {every: 100 steps}
eval:
  every: 100 steps
  max_tokens: 16K
  sets:
    code: {path: "builtin:code-validation"}
    prose: {path: "builtin:prose-validation"}
log: {every: 2s}
