# 500B parameters and 10T tokens on 5,120 B200s. `longstride plan 500b` and `longstride compile 500b` need neither the
# cluster nor the corpus. The paths are placeholders.
model:
  layers: 158
  dim: 16384
  heads: 128
  kv_heads: 8
  mlp_dim: 52224
  vocab_size: 128256
  rope_theta: 500000
  qk_norm: true
  init_std: 0.005
  z_loss: 1e-4
  remat: auto
data:
  seq_len: 8192
  sources:
    web: {path: /workspace/corpus/web, dtype: uint32, stock: 4T, weight: 70}
    code: {path: /workspace/corpus/code, dtype: uint32, stock: 700B, weight: 20}
    books: {path: /workspace/corpus/books, dtype: uint32, stock: 300B, weight: 10}
  cache: {dir: /scratch/longstride, size: 1 TB}
# Four rows for each group of 8 GPUs: with fewer, the all-gather of a layer's weights would outlast its matmuls.
train: {batch_size: 2560, length: 10T tokens}
# At 400 Gb/s, gradients in float32 would take longer to send than to compute.
optimizer: {lr: 8e-5, warmup: 100B tokens, final_lr_ratio: 0.01, reduce_dtype: mixed}
mesh: {data: 5, fsdp: 128, tensor: 8}
checkpoint:
  every: 1h
  keep: 3
  local: {dir: /dev/shm/longstride, every: auto}
  archive: {path: /archive/500b, every: 1 day}
cluster:
  gpu: B200
  gpu_memory: 183359 MiB  # As nvidia-smi reports it. The step fills 90% of it, to recompute less.
  hosts: 640
  gpus_per_host: 8
  network: 400 Gb/s
  price: 2.50
  deadline: 76 days
  failures: {count: 419, time: 54 days, gpus: 16384}  # Llama 3's record, which `plan` scales to this cluster.
  storage: {size: 120 TB, read: 40 GB/s, write: 25 GB/s, side_files: 500 GB}
