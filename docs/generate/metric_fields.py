"""Every field of `metrics.jsonl` and `eval.jsonl`, with its meaning. A test compares them with a real record's."""

STEP_FIELDS = {
    "step": "The step's number, from 1. Step n reads batch n, even if its update is skipped.",
    "tokens": "The tokens so far: rows times their length, padding included.",
    "targets": "The scored positions so far.",
    "step_targets": "The scored positions of this step.",
    "loss": "The mean cross-entropy over the scored positions, in nats, without the z-loss.",
    "source_loss": "The mean loss of each source that has a scored position in this step.",
    "source_targets": "The scored positions of each such source.",
    "worst_row": "The row that raised this step's loss most, counted from 0. `data show --row` prints it.",
    "worst_row_loss": "The mean loss of `worst_row`.",
    "largest_logit": "The output layer's largest logit at a scored position.",
    "mtp_loss": "With multi-token prediction (MTP), its loss.",
    "largest_attention_logit": "With QK-clip, the largest attention logit before clipping.",
    "layer_norms": "Every `log.layer_norms_every`: the `gradient`, `weight` and `update` norms of each layer.",
    "expert_load_max": "In an MoE, the load of the busiest expert of any layer, over the mean load.",
    "expert_load_min": "In an MoE, the load of the idlest expert of any layer, over the mean load.",
    "expert_overflow": "The share of the router's choices that missed the first round of dispatch along `mesh.expert`.",
    "expert_layers": "Every tenth step, by layer: `load_max`, and how many experts are `idle` (under 10% of the mean).",
    "lr": "The learning rate.",
    "grad_norm": "The gradient's global norm, before clipping.",
    "skipped": "Whether the update was skipped, because the gradient had a NaN or an infinity.",
    "loss_scale": "The loss scale of float16. It is 1 with any other dtype.",
    "batch_hash": "A fingerprint of the global batch as the devices saw it. It is the same on any number of hosts.",
    "time": "When the line was written, in Unix seconds.",
    "step_seconds": "The step's duration, without saves, evaluation and compilation.",
    "tokens_per_second": "The step's tokens over `step_seconds`, for the whole job.",
    "mfu": "Model FLOPs utilization, from 0 to 1. It is `null` if the device's peak is not known.",
    "hfu": "Hardware FLOPs utilization: `mfu` with the FLOPs that activation checkpointing repeats.",
    "data_wait_seconds": "How long rank 0 waited for data before this step.",
    "bytes_fetched": "The bytes that rank 0 has read from the corpus since the job started.",
    "slowest_rank_seconds": (
        "The longest that any rank spent on its own work before this step. If it is near `step_seconds`, a host is "
        "holding the GPUs up. Short steps are averaged over 0.25 s, and the value is rounded by up to 0.3%."
    ),
    "device_memory_bytes": "The fullest device's peak memory in this job, to within 0.3%. It is `null` on a CPU.",
    "extra": "The numbers that callbacks logged for this step, by name.",
}

SCORE_FIELDS = {
    "loss": "The mean cross-entropy over the targets, in nats, without dropout or z-loss.",
    "perplexity": "`exp(loss)`.",
    "bits_per_byte": "The summed loss in bits, over `bytes`. It is `null` if the tokenizer is not known.",
    "targets": "The scored positions.",
    "bytes": "The UTF-8 bytes that the targets stand for. A special token such as EOS has none.",
}

EVAL_FIELDS = {
    "version": "The version of this record's format.",
    "step": "The step whose weights were evaluated.",
    "tokens": "The tokens that those weights were trained on.",
    **SCORE_FIELDS,
    "sets": "The results of each validation set. The fields above cover all sets, weighted by their targets.",
    "tasks": "The results of each downstream task, if there are any.",
    "seconds": "How long the evaluation took.",
    "not_comparable": "The reasons, if any, why this result cannot be compared with the run's previous one.",
    "extra": "The numbers that callbacks logged for this evaluation, by name.",
}

SET_FIELDS = SCORE_FIELDS | {
    "tokenizer": "The tokenizer's identity. Losses are comparable only if this and the next three fields are equal.",
    "split": "A hash of the set's content, its tokens, and the number of windows that were read.",
    "packing": "The sequence length, and how documents were packed into rows.",
    "mask": "The rules that decided which positions were scored.",
}

TASK_FIELDS = {
    "accuracy": "How often the answer is the likeliest choice, or each token of a completion is the likeliest token.",
    "normalized_accuracy": "The accuracy with each choice's loss divided by its characters. `null` for completions.",
    "bits_per_byte": "The loss of the right answers in bits, over their UTF-8 bytes.",
    "examples": "The number of examples.",
    "content": "A hash of the tokenized examples. Results are comparable only if it is equal.",
}
