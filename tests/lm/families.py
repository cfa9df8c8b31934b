"""Every recurrent or hybrid family of transformers, built small from its config."""

import pytest
import torch

VOCABULARY = 64

# Each config takes those of these that it has.
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "intermediate_size": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 2),
    **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token", "n_group", "topk_group"), 1),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("shared_intermediate_size", "moe_shared_expert_intermediate_size"), 16),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_num_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 8,
    "linear_head_dim": 8,
    **dict.fromkeys(("state_size", "mamba_d_state", "ssm_state_size"), 6),
    **dict.fromkeys(("num_heads", "mamba_n_heads", "mamba_num_heads", "n_mamba_heads"), 8),
    **dict.fromkeys(("mamba_d_head", "mamba_head_dim", "mamba_headdim"), 8),
    **dict.fromkeys(("n_groups", "mamba_n_groups"), 2),
    **dict.fromkeys(("chunk_size", "mamba_chunk_size", "block_size"), 8),
    "mamba_d_ssm": 64,
    "lru_width": 32,
}
_HYBRID = {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
_SHARED_BLOCKS = {"layers_block_type": ["mamba", "hybrid", "mamba", "hybrid"]}

FAMILIES = {
    "mamba": {},
    "falcon_mamba": {},
    "jamba": {"attn_layer_period": 4, "attn_layer_offset": 3},
    "zamba": _SHARED_BLOCKS | {"n_mamba_heads": 2},
    "mamba2": {},
    "bamba": {"attn_layer_indices": [3]},
    "falcon_h1": {},
    "granitemoehybrid": _HYBRID,
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "mamba", "attention"]},
    "zamba2": _SHARED_BLOCKS,
    "qwen3_next": _HYBRID,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "qwen4_text": {},
    "qwen4_moe_text": {},
    "qwen4_exp_text": {"hc_lowrank": 8, "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "olmo_hybrid": _HYBRID,
    "lara_mini": _HYBRID,
    "kimi_linear": _HYBRID,
    "bailing_hybrid": _HYBRID,
    "glm5_next_text": {"qk_rope_head_dim": 0, "head_dim": 0, "index_head_dim": 8, "index_n_heads": 2},
    "minimax": _HYBRID,
    "xlstm": {"hidden_size": 128, "num_heads": 2, "num_blocks": 4},
    "rwkv": {},
    "recurrent_gemma": {},
    "zaya": {"num_key_value_heads": 2},
    "lfm2": {"full_attn_idxs": [3]},
}


def small(family, **changes):
    transformers = pytest.importorskip("transformers")
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    kind = transformers.CONFIG_MAPPING[family]
    sizes = {name: value for name, value in _SMALL.items() if name in kind.__dataclass_fields__}
    config = kind(**sizes | FAMILIES.get(family, {}) | changes)
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(0)
        if family == "glm5_next_text":  # It has a head only together with a vision tower.
            vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
            vision |= {"out_hidden_size": 32, "projection_intermediate_size": 16}
            both = transformers.Glm5NextConfig(text_config=config, vision_config=vision)
            return transformers.Glm5NextForConditionalGeneration(both).eval()
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def tokens(batch=2, length=24):
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(0))
