"""Builds a tiny random model of any causal language model in transformers."""

import contextlib

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCAB = 211
_MOST_PARAMETERS = 30_000_000

_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input text_vocab_size",
    64: """hidden_size d_model n_embd n_embed embed_dim emb_dim dim embedding_size embedding_dim
        word_embed_proj_dim lru_width attention_hidden_size""",
    32: """intermediate_size ffn_dim d_ff n_inner dff decoder_ffn_dim encoder_ffn_dim d_inner
        ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp
        shared_intermediate_size expert_ffn_hidden_size dense_intermediate_size""",
    16: """head_dim d_head v_head_dim kv_lora_rank q_lora_rank global_head_dim kv_channels
        hidden_size_per_layer_input mamba_chunk_size chunk_size linear_key_head_dim
        linear_value_head_dim mamba_d_state state_size ssm_state_size""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: """num_attention_heads n_head n_heads num_heads num_key_value_heads decoder_attention_heads
        encoder_attention_heads attention_heads num_experts num_local_experts n_routed_experts
        moe_num_experts""",
    2: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth
        num_experts_per_tok moe_topk moe_k""",
    1: "n_group topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}
SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
# So that a scale or a softcap that was dropped would show.
SMALL.update(final_logit_softcapping=0.7, logits_soft_cap=0.7, logit_scale=0.6, logits_scaling=1.7)
SMALL.update(lm_head_multiplier=0.4, output_multiplier=0.8, is_decoder=True, use_cache=False)
SMALL.update(n_shared_experts=1)


def _shrunk(config, changes):
    """The keywords that build this config again, smaller."""
    given = config.to_dict()
    found = {
        name: size
        for name, size in changes.items()
        if isinstance(given.get(name, ""), (int, float, type(None)))
    }
    for name, value in given.items():
        part = vars(config).get(name)
        if isinstance(part, transformers.PretrainedConfig):
            found[name] = {"model_type": part.model_type, **_shrunk(part, changes)}
        elif name.endswith("token_id") and isinstance(value, (int, list)):
            found[name] = 1
    return found


def _attempts(kind):
    default = transformers.AutoConfig.for_model(kind)
    latent = {"head_dim": 8} if hasattr(default.get_text_config(), "qk_rope_head_dim") else {}
    depth = {name: 4 for name, size in SMALL.items() if size == 2 and "layer" in name}
    mamba = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_ssm": 128, "n_groups": 1}
    top_1 = {"num_experts_per_tok": 1, "num_key_value_heads": 2}
    for extra in (latent, depth, mamba, {"num_heads": 8, "n_groups": 1}, top_1):
        yield _shrunk(default, {**SMALL, **extra})
    yield _shrunk(default, {name: size for name, size in SMALL.items() if size != 16})
    yield _shrunk(default, {name: size for name, size in SMALL.items() if name not in depth})


def build(kind):
    """A model that runs steps unfused, or None if these sizes do not suit the architecture."""
    with contextlib.suppress(Exception):
        for options in _attempts(kind):
            with contextlib.suppress(Exception):
                config = transformers.AutoConfig.for_model(kind, **options)
                with torch.device("meta"):
                    blank = transformers.AutoModelForCausalLM.from_config(config)
                if sum(x.numel() for x in blank.parameters()) > _MOST_PARAMETERS:
                    continue
                model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
                tokens = torch.randint(5, 100, (2, 8))
                for _ in range(2):  # a few keep their graph, and cannot take a second step
                    loss = model(input_ids=tokens, labels=tokens).loss
                    loss.backward()
                if loss.isfinite():
                    return model
    return None
