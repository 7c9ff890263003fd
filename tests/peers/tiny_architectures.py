"""Tiny random models of transformers' architectures, shrunk from their default settings."""

import copy

import torch
import transformers
from transformers.models.auto import modeling_auto

# An architecture gets the first of these heads that it has.
_TASKS = {
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForSpeechSeq2Seq": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
_SIZES = {
    1: "n_group topk_group n_groups mamba_n_groups n_shared_experts first_k_dense_replace",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth
        num_decoder_layers num_encoder_layers num_attention_heads n_head n_heads num_heads
        num_key_value_heads num_kv_heads encoder_attention_heads decoder_attention_heads
        attention_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads
        linear_num_value_heads index_n_heads""",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state mamba_chunk_size",
    32: """head_dim d_kv v_head_dim qk_head_dim kv_channels linear_key_head_dim mamba_d_head
        linear_value_head_dim index_head_dim time_step_rank mamba_dt_rank""",
    64: """hidden_size n_embd d_model dim embed_dim emb_dim embedding_size word_embed_proj_dim
        out_hidden_size projection_dim pooler_hidden_size q_lora_rank kv_lora_rank
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        hidden_size_per_layer_input attention_hidden_size lru_width""",
    96: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    128: """intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size
        hidden_dim intermediate_size_mlp dff mamba_d_ssm""",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
# These are None by default, to be worked out from sizes that are shrunk here.
_ALSO_IF_NONE = ("num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts")
# These name layers by number. Left out, they are worked out again.
_DROPPED = ("out_features", "out_indices", "stage_names", "per_layer_config")

_ROPE_IN_THREE = {"text_config": {"rope_parameters": {"mrope_section": [4, 6, 6]}}}
_HALF_ROPE = {"rope_parameters": {"mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5}}
_TWO_STAGES = {"depths": [1, 1], "num_heads": [2, 2]}
_GEMMA4 = {"global_head_dim": 32}
_CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere": {"use_qk_norm": True},  # Its gains are matrices.
    "convnext": {"hidden_sizes": [64] * 4, "depths": [1] * 4},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "esm": {"vocab_size": 96, "pad_token_id": 0},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma4": {"text_config": _GEMMA4},
    "gemma4_text": _GEMMA4,
    "glm4v": {"text_config": _HALF_ROPE},
    "glm4v_moe": {"text_config": _HALF_ROPE},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4": {
        "vision_config": dict.fromkeys(
            ("vision_output_dim", "projector_input_dim", "projector_output_dim"), 128
        )
    },
    "mamba2": {"num_heads": 4},
    "qwen2_5_vl": _ROPE_IN_THREE,
    "qwen2_vl": _ROPE_IN_THREE,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "swin": _TWO_STAGES,
    "swinv2": _TWO_STAGES,
}


def auto_class(kind):
    return getattr(transformers, next(task for task, kinds in _TASKS.items() if kind in kinds))


def settings(kind, **changes):
    defaults = transformers.AutoConfig.for_model(kind).to_dict()
    return _merged(_shrunk(defaults), _CHANGES.get(kind, {}) | changes)


def model(kind, **changes):
    config = transformers.CONFIG_MAPPING[kind].from_dict(settings(kind, **changes))
    torch.manual_seed(0)
    built = auto_class(kind).from_config(config).eval()
    for parameter in built.parameters():  # Some start as zeros, or too small to matter.
        if parameter.is_floating_point():
            spread = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.1
            parameter.data += spread * torch.randn_like(parameter) / 2
    return built


def _shrunk(settings):
    small = copy.deepcopy(settings)
    layers = settings.get("num_hidden_layers") or settings.get("num_layers")
    for name, value in settings.items():
        if name in _DROPPED:
            del small[name]
        elif isinstance(value, dict):
            small[name] = _shrunk(value)
        elif name in _SIZE_OF and (type(value) is int or name in _ALSO_IF_NONE):
            small[name] = _SIZE_OF[name] if value != 0 else 0
        elif str(name).endswith(("token_id", "token_index")) and type(value) is int:
            small[name] = min(value, 90)
        elif name == "mrope_section":
            small[name] = [4, 6, 6]
        elif isinstance(value, list) and len(value) == layers:
            # The first layer, and the first of another kind if there is one.
            small[name] = [value[0], next((v for v in value if v != value[0]), value[0])]
    if "qk_rope_head_dim" in small and "head_dim" in small:
        small["head_dim"] = small["qk_rope_head_dim"]
    return small


def _merged(settings, changes):
    nested = {
        name: _merged(settings[name], value)
        for name, value in changes.items()
        if isinstance(value, dict) and isinstance(settings.get(name), dict)
    }
    return settings | changes | nested


def outputs(model, **inputs):
    """The logits, or the last hidden state of a model with no head."""
    config, tokens = model.config, torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6]])
    torch.manual_seed(0)
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        inputs |= {"pixel_values": torch.randn(1, 3, size, size, dtype=model.dtype)}
    elif model.main_input_name == "input_features":
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        inputs |= {"input_features": torch.randn(shape, dtype=model.dtype)}
    else:
        inputs = {"input_ids": tokens} | inputs
    if config.is_encoder_decoder:
        inputs |= {"decoder_input_ids": tokens}
    with torch.no_grad():
        return model(**inputs)[0].float().numpy()
