"""A learning-rate schedule: a function from a point after the warm-up to a share of `optimizer.lr`."""

from longstride.trainer.extensions import register


def inverse_sqrt(point, power=0.5):
    return max(point.final_lr_ratio, (max(point.warmup, 1) / point.now) ** power)


register("schedule", "inverse_sqrt", inverse_sqrt)
