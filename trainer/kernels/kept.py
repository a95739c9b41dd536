"""The names of the kernels' results that activation checkpointing can keep for the backward pass. Imports no JAX."""

ATTENDED = "attended"
"""The result of attention, whichever kernel computed it."""
ROUTES = "routes"
"""The choice of experts. It is always kept, since rounding could change it if it were made again."""
LARGEST_LOGITS = "largest_attention_logits"
"""Each head's largest attention logit, for QK-clip. It is always kept."""
FP8_INPUTS = "fp8_inputs"
"""The inputs of a layer's fp8 matmuls, once they are quantized."""
DELTA_RESULT, DELTA_STATES = "delta_result", "delta_states"
"""The delta rule's result, and its state before each span of a row."""
DELTA_CHUNK, DELTA_SPAN = 64, 1024
"""The tokens in one chunk of the delta rule, and the most tokens in one span on a GPU."""
