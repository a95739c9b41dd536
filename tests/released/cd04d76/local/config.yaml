# The resolved config of this run, written again at each start.
run:
  dir: /tmp/stored/local
  seed: 3
  time_limit: null
model:
  layers: 1
  dim: 4
  heads: 2
  kv_heads: 1
  head_dim: 2
  mlp_dim: 8
  experts: null
  vocab_size: 257
  tie_embeddings: true
  scale_embeddings: false
  qkv_bias: false
  qk_norm: false
  attention_scale: null
  window: null
  window_pattern: L
  rope_theta: 10000.0
  rope_scaling: null
  local_rope_theta: null
  rope_pattern: R
  norm_eps: 1.0e-05
  norm_position: before
  zero_centered_norm: false
  parts:
    norm: rms_norm
    attention: grouped_query
    mlp: swiglu
    layer: sublayers
  options: {}
  init_std: 0.02
  init_from: null
  dropout: 0.0
  z_loss: 0.0
  compute_dtype: float32
  fp8: false
  scan: auto
  remat: none
  attention: auto
  max_documents: 32
  loss_chunk: 0
data:
  seq_len: 16
  packing: document
  mask_attention: null
  reset_positions: null
  mask_loss: null
  sources:
    notes:
      path: /tmp/stored/corpus/train
      weight: 1.0
      dtype: null
      eos_id: null
      bos_id: null
      boundaries: auto
      tokenizer: null
      max_epochs: null
      stock: null
      storage_options: {}
  phases: []
  ramp: null
  skip: []
  max_epochs: null
  cache:
    dir: null
    size: 10000000000 B
    ahead: 10000
  prefetch: 4
  read: mmap
  max_open_files: 64
  connections: 16
  patience: 5min
train:
  batch_size: 8
  microbatches: 1
  length: 8 steps
  max_skipped_steps: 25
optimizer:
  kind: adamw
  options: {}
  muon:
    momentum: 0.95
    steps: 5
    exclude: []
  lr: 0.03
  schedule: cosine
  warmup: 2 steps
  decay: null
  horizon: null
  final_lr_ratio: 0.1
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  clip_norm: 1.0
  lr_multipliers: {}
  decay_multipliers: {}
  frozen: []
  first_moment_dtype: float32
  reduce_dtype: float32
  initial_loss_scale: 32768.0
  loss_scale_window: 2000
mesh:
  data: auto
  fsdp: 2
  tensor: 1
  expert: 1
  context: 1
  pipeline: 1
xla:
  flags: []
  overlap: true
  deterministic: false
  compilation_cache: true
  cache_dir: null
  keep_freed_memory: true
  trace_from: null
  trace_steps: 3
checkpoint:
  every: 3 steps
  keep: 1
  keep_every: 0
  deadline: 10min
  mean_time_between_failures: 6h
  local:
    dir: /tmp/stored/pieces
    every: 5 steps
    copies: 1
    lost_share: 0.02
  archive:
    path: null
    options: {}
    every: 1d
    keep: null
    patience: 2min
eval:
  sets: {}
  tasks: {}
  every: 1000 steps
  max_tokens: null
  seq_len: null
  batch_size: null
log:
  every: 10s
  tensorboard: false
  layer_norms_every: never
  wandb: null
  mlflow: null
  tracker_wait: 30s
  alert_command: null
launch:
  devices_per_process: null
  deadlines:
    start: 30min
    join: 10min
    restore: 1h
    compile: 1h
    data: 10min
    step: 10min
    save: 30min
    evaluate: 1h
    finish: 4h
  heartbeat_timeout: 30s
  hang_timeout: 10s
  standby: true
  replace_stragglers: false
  max_failures: 8
  backoff: 1s
  host_failures: 2
  min_replicas: null
  warning: null
divergence:
  rewind: false
  spike: 1.5
  patience: 20
  skip_more: 0
  max_rewinds: 5
  replay_every: 0
cluster:
  gpu: null
  gpu_memory: null
  gpu_tflops: null
  hosts: null
  gpus_per_host: null
  link: null
  network: null
  price: null
  mfu: null
  deadline: null
  failures: null
  detection: null
  restart: 5min
  save_stall: null
  storage:
    size: null
    read: null
    write: null
    archive_size: null
    side_files: 0 B
  targets:
    load: 10min
    write: 5min
extensions:
  modules: []
  callbacks: {}
