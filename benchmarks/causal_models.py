"""Every causal language model of transformers that shrinks, in bf16: clean, and with a fault."""

import argparse
import random
import warnings
from collections import Counter

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import lab
from benchmarks.architectures import linear_layers, stored_in, with_fault
from benchmarks.measure import show

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
FACTOR = 1.08
VOCABULARY, TOKENS, LAYERS = 128, 16, 2
MOST_WEIGHTS = 5_000_000

# Each size, and the names that configurations have for it.
_SIZES = (
    (VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    (64, "hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim lru_width"),
    (64, "word_embed_proj_dim attention_hidden_size input_embedding_size output_embedding_size"),
    (96, "intermediate_size ffn_dim ffn_hidden_size d_ff dff d_inner n_inner dim_ff"),
    (96, "decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp dense_intermediate_size"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (32, "expert_ffn_hidden_size q_lora_rank"),
    (LAYERS, "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers"),
    (LAYERS, "num_decoder_layers num_encoder_layers"),
    (4, "num_attention_heads num_heads n_head n_heads attention_heads linear_num_value_heads"),
    (4, "decoder_attention_heads encoder_attention_heads index_n_heads"),
    (4, "num_encoder_attention_heads num_decoder_attention_heads"),
    (2, "num_key_value_heads num_kv_heads kv_n_heads linear_num_key_heads"),
    (16, "head_dim d_head dim_head kv_channels v_head_dim kv_lora_rank global_head_dim"),
    (16, "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input index_head_dim"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts"),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace"),
    (8, "mamba_n_heads mamba_num_heads n_mamba_heads state_size mamba_d_state ssm_state_size"),
    (16, "mamba_d_head mamba_head_dim mamba_chunk_size chunk_size"),
    (128, "max_position_embeddings n_positions max_seq_len mamba_d_ssm"),
    (0, "num_kv_shared_layers"),
)
SIZES = {name: size for size, names in _SIZES for name in names.split()}
# A configuration may leave these as None, although its model needs them.
_NEEDED = ("num_key_value_heads", "n_routed_experts", "num_experts_per_tok", "head_dim")


class DoesNotShrinkError(Exception):
    """The model cannot be built, or does not run, at the small sizes."""


def shrunk(model_type, dtype=torch.float32):
    """A tiny random model of this type and its named inputs. The seed is fixed."""
    try:
        config = _small_config(transformers.AutoConfig.for_model(model_type))
        with torch.device("meta"):
            count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
        if count > MOST_WEIGHTS:
            raise ValueError(f"it keeps {count:,} weights")
        with torch.random.fork_rng(devices=()), torch.no_grad():
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            inputs = {"input_ids": torch.randint(3, VOCABULARY, (2, TOKENS))}
            if not stored_in(model.eval(), dtype)(**inputs).logits.isfinite().all():
                raise ValueError("its logits are not finite")
    except Exception as error:
        raise DoesNotShrinkError(f"{type(error).__name__}: {_one_line(error)}") from error
    return model, inputs


def _small_config(config):
    """It is built anew, so that whatever it derives from the sizes follows them."""
    defaults = config.to_dict()
    settings = {name: SIZES[name] for name in SIZES if type(defaults.get(name)) is int}
    settings |= {name: SIZES[name] for name in _NEEDED if defaults.get(name, 0) is None}
    if "kv_lora_rank" in settings:  # latent attention has no groups, and derives its head's width
        settings["num_key_value_heads"] = SIZES["num_attention_heads"]
        settings.pop("head_dim", None)
    for name, value in defaults.items():
        if name.endswith("token_id") and isinstance(value, int) and value >= VOCABULARY:
            settings[name] = 0
        elif isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            settings[name] = _small_config(part).to_dict()
        elif isinstance(value, list) and len(value) == defaults.get("num_hidden_layers"):
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            settings[name] = (kinds * LAYERS)[:LAYERS]  # a hybrid keeps both kinds of layer
    if "is_decoder" in defaults:
        settings["is_decoder"] = True
    return type(config)(**settings)


def used_linear_layers(model, inputs):
    """Those that are called as modules and give more than zeros, so that a factor is a fault."""
    used = {}
    hooks = [
        model.get_submodule(name).register_forward_hook(
            lambda _, x, y, name=name: used.update({name: torch.is_tensor(y) and bool(y.any())})
        )
        for name in linear_layers(model)
    ]
    with torch.no_grad():
        model(**inputs)
    for hook in hooks:
        hook.remove()
    return [name for name, is_used in used.items() if is_used]


def outcomes(model_type):
    """What became of the clean bf16 model, and of a copy with one linear layer 8% off."""
    (reference, inputs), (clean, _) = shrunk(model_type), shrunk(model_type, torch.bfloat16)
    layer = random.Random(model_type).choice(used_linear_layers(clean, inputs))
    for candidate, culprit in ((clean, None), (with_fault(clean, layer, "output", FACTOR), layer)):
        try:
            result = lab.check(candidate, reference, inputs, gradients=False)
        except Exception as error:
            yield "raised", f"{type(error).__name__}: {_one_line(error)}"
            continue
        if culprit is None:
            yield "clean" if result else "not clean", result.summary()
        else:
            placed = "placed" if result.culprit == culprit else "not placed"
            yield "passed" if result else placed, f"(at {culprit}) {result.summary()}"


def _one_line(error):
    return " ".join(str(error).split())[:200]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODEL_TYPES, metavar="NAME")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take one type in N")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts, models = Counter(), 0
    for model_type in (options.only or MODEL_TYPES)[:: options.every]:
        try:
            found = list(outcomes(model_type))
        except DoesNotShrinkError as error:
            print(f"{model_type:<28} does not shrink: {error}", flush=True)
            continue
        models += 1
        for outcome, sentence in found:
            counts[outcome] += 1
            detail = "" if outcome in ("clean", "placed") else f": {sentence}"
            print(f"{model_type:<28} {outcome}{detail}", flush=True)
    show(f"Checks that raised, in {models} models", counts["raised"], at_most=0)
    for outcome, what in (("clean", "Clean copies passed"), ("placed", "Faults placed exactly")):
        show(what, 100 * counts[outcome] / max(models, 1), at_least=98, unit="%")
    show("Faults that passed", counts["passed"], at_most=0)


if __name__ == "__main__":
    main()
