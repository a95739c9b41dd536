"""MaxText's own training loop on its synthetic data, with its layers unrolled, no remat and every cloud service off."""

import os

import job

os.environ.update(DECOUPLE_GCLOUD="TRUE", NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1", HF_HUB_OFFLINE="1")

import maxtext
from maxtext.common.metric_logger import MetricLogger
from maxtext.trainers.pre_train import train

SWITCHED_OFF = """scan_layers enable_checkpointing enable_goodput_recording monitor_goodput monitor_step_time_deviation
    enable_gcp_goodput_metrics enable_gcp_step_deviation_metrics report_heartbeat_metric_for_gcp_monitoring
    report_performance_metric_for_gcp_monitoring managed_mldiagnostics_on_demand_profiling enable_wandb
    enable_tensorboard enable_dropout"""
settings = dict.fromkeys(SWITCHED_OFF.split(), "false") | {
    "run_name": "benchmark",
    "base_output_directory": job.FOLDER,
    "jax_cache_dir": os.path.join(os.environ["XDG_CACHE_HOME"], "maxtext"),
    "hardware": "cpu",
    "skip_jax_distributed_system": "true",
    "dataset_type": "synthetic",
    "attention": "dot_product",
    "remat_policy": "none",
    "base_num_decoder_layers": job.MODEL["layers"],
    "base_emb_dim": job.MODEL["dim"],
    "base_num_query_heads": job.MODEL["heads"],
    "base_num_kv_heads": job.MODEL["kv_heads"],
    "head_dim": job.MODEL["head_dim"],
    "base_mlp_dim": job.MODEL["mlp_dim"],
    "vocab_size": job.MODEL["vocab_size"],
    "dtype": job.MODEL["compute_dtype"],
    "max_target_length": job.SEQ_LEN,
    "per_device_batch_size": job.BATCH_SIZE,
    "steps": job.STEPS,
}
write_metrics = MetricLogger.write_metrics


def write_and_report(self, metrics, *arguments, **keywords):
    write_metrics(self, metrics, *arguments, **keywords)
    job.step_done(float(metrics["scalar"]["learning/loss"]))


MetricLogger.write_metrics = write_and_report
base = os.path.join(os.path.dirname(maxtext.__file__), "configs", "base.yml")
train.main(["train", base, *(f"{name}={value}" for name, value in settings.items())])
