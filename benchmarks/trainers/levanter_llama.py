"""Levanter's own training loop on examples in memory, with no remat, no tracker and every cloud service off."""

import os

import job

os.environ.update(MARIN_PREFIX=str(job.FOLDER), MARIN_TEMP_PREFIX=str(job.FOLDER), HF_HUB_OFFLINE="1")

import jmp
import numpy as np
from levanter import callbacks
from levanter.callbacks.watch import WatchConfig
from levanter.checkpoint import CheckpointerConfig
from levanter.data.dataset import ListAsyncDataset
from levanter.data.text.datasets import DirectDatasetComponent, LmDataConfig
from levanter.data.text.examples import GrugLmExample
from levanter.distributed import DistributedConfig
from levanter.main import train_lm
from levanter.models.llama import LlamaConfig
from levanter.optim.config import AdamConfig
from levanter.tracker import NoopConfig
from levanter.trainer import TrainerConfig
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

# Levanter takes the vocabulary's size from a tokenizer.
tokenizer = str(job.FOLDER / "tokenizer")
words = models.WordLevel({f"w{number}": number for number in range(job.MODEL["vocab_size"])}, unk_token="w0")
PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="w1").save_pretrained(tokenizer)
rows = np.random.default_rng(0).integers(job.MODEL["vocab_size"], size=(64, job.SEQ_LEN), dtype=np.int32)
examples = ListAsyncDataset([GrugLmExample.causal(row) for row in rows])

callbacks.pbar_logger = lambda **_: lambda info: job.step_done(float(info.loss))
train_lm.main(
    train_lm.TrainLmConfig(
        data=LmDataConfig(tokenizer=tokenizer, components={"rows": DirectDatasetComponent({"train": examples})}),
        model=LlamaConfig(
            num_layers=job.MODEL["layers"],
            hidden_dim=job.MODEL["dim"],
            num_heads=job.MODEL["heads"],
            num_kv_heads=job.MODEL["kv_heads"],
            intermediate_dim=job.MODEL["mlp_dim"],
            max_seq_len=job.SEQ_LEN,
            gradient_checkpointing=False,
            scan_layers=False,
            tokenizer=tokenizer,
        ),
        optimizer=AdamConfig(learning_rate=job.OPTIMIZER["lr"]),
        trainer=TrainerConfig(
            mp=jmp.get_policy(f"params=float32,compute={job.MODEL['compute_dtype']}"),
            train_batch_size=job.BATCH_SIZE,
            num_train_steps=job.STEPS,
            tracker=NoopConfig(),
            watch=WatchConfig(interval=0),
            log_dir=job.FOLDER / "logs",
            log_jaxprs=False,
            log_xla_hlo=False,
            checkpointer=CheckpointerConfig(base_path=str(job.FOLDER / "checkpoints"), save_interval=None),
            distributed=DistributedConfig(initialize_jax_distributed=False),
            require_accelerator=False,
            jax_compilation_cache_dir=os.path.join(os.environ["XDG_CACHE_HOME"], "levanter"),
        ),
    )
)
