"""transformers' Llama under torch.compile, with fused AdamW and clipping, on random tokens and on any GPU."""

import job
import torch
from transformers import LlamaConfig, LlamaForCausalLM

device = "cuda" if torch.cuda.is_available() else "cpu"
config = LlamaConfig(
    num_hidden_layers=job.MODEL["layers"],
    hidden_size=job.MODEL["dim"],
    num_attention_heads=job.MODEL["heads"],
    num_key_value_heads=job.MODEL["kv_heads"],
    intermediate_size=job.MODEL["mlp_dim"],
    vocab_size=job.MODEL["vocab_size"],
    tie_word_embeddings=job.MODEL["tie_embeddings"],
    max_position_embeddings=job.SEQ_LEN,
    use_cache=False,
)
with torch.device(device):
    model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=job.OPTIMIZER["lr"], weight_decay=0.1, fused=True)
compiled = torch.compile(model)
dtype = getattr(torch, job.MODEL["compute_dtype"])
for _ in range(job.STEPS):
    for tokens in torch.randint(config.vocab_size, (job.BATCH_SIZE, job.SEQ_LEN), device=device).chunk(
        job.MICROBATCHES
    ):
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = compiled(input_ids=tokens, labels=tokens).loss
        (loss / job.MICROBATCHES).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    job.step_done(loss.item())
