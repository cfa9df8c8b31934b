"""transformers' gated delta kernels as a backend that the command line can name.

    rnncheck compare --cells gated-delta --backends examples.serving_kernel:qwen3_next

On a GPU with fla-core installed, transformers hands these calls to fla's kernels. Elsewhere torch runs them.
"""

from transformers.models.qwen3_next import modeling_qwen3_next as model

import rnncheck

qwen3_next = rnncheck.as_backend(
    model.torch_chunk_gated_delta_rule, decode=model.torch_recurrent_gated_delta_rule
)
