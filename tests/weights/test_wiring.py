"""A moved scale passes only if the model, when it is run, really cancels it."""

import copy

import pytest
import torch
import transformers

from tests.weights.quantisers import found

QKV = [f"self_attn.{role}_proj" for role in "qkv"]
MLP = ["mlp.gate_proj", "mlp.up_proj"]
FIRST, SECOND = "input_layernorm", "post_attention_layernorm"


def tiny(family):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 96, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    options = {"pad_token_id": 0, "initializer_range": 0.1, "ffn_dim": 96}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for vector in (each for each in model.parameters() if each.ndim == 1):
        vector += 0.15 * torch.randn_like(vector)
    return model


@pytest.mark.parametrize(
    ("family", "writer", "offset", "readers", "verdict"),
    [
        ("llama", FIRST, 0, QKV, "rounding"),
        ("llama", FIRST, 1, QKV, "mismatch"),
        ("llama", SECOND, 0, QKV, "mismatch"),
        ("llama", FIRST, 0, [*QKV, *MLP], "mismatch"),
        ("llama", "mlp.up_proj", 0, ["mlp.down_proj"], "rounding"),
        ("gemma", SECOND, 1, MLP, "rounding"),
        ("gemma2", FIRST, 1, QKV, "rounding"),
        ("gemma2", FIRST, 0, QKV, "mismatch"),
        ("gemma2", SECOND, 1, MLP, "mismatch"),
        ("gemma3_text", "pre_feedforward_layernorm", 1, MLP, "rounding"),
        ("mixtral", SECOND, 0, ["mlp.gate", "mlp.experts.gate_up_proj"], "rounding"),
        ("mixtral", SECOND, 0, ["mlp.experts.gate_up_proj"], "mismatch"),
        ("phi", FIRST, 0, [*QKV, "mlp.fc1"], "rounding"),
        ("phi", FIRST, 0, QKV, "mismatch"),
        ("phi", "mlp.fc1", 0, ["mlp.fc2"], "inconclusive"),
        ("opt", "self_attn_layer_norm", 0, QKV, "rounding"),
        ("opt", "fc1", 0, ["fc2"], "rounding"),
        ("bloom", FIRST, 0, ["self_attention.query_key_value"], "rounding"),
        ("gpt_neox", SECOND, 0, ["mlp.dense_h_to_4h"], "rounding"),
        ("olmo2", SECOND, 0, MLP, "inconclusive"),
    ],
)
def test_a_scale_passes_only_between_a_layer_and_its_readers(
    family, writer, offset, readers, verdict
):
    source = tiny(family)
    model = copy.deepcopy(source)

    def own(name):
        ends = f".0.{name}", f".0.{name}.weight"
        return [each for key, each in model.named_parameters() if key.endswith(ends)]

    (weight,) = own(writer)
    factors = torch.randn(len(weight)).mul(0.5).exp()
    weight.add_(offset).div_(factors if weight.ndim == 1 else factors[:, None]).sub_(offset)
    for bias in own(f"{writer}.bias"):
        bias /= factors
    for reader in readers:
        own(reader)[0].mul_(factors)
    ids = torch.arange(1, 9)[None]
    is_same = torch.allclose(model(ids).logits, source(ids).logits, atol=1e-4)
    assert is_same == (verdict == "rounding")
    assert found(model, source)[2] != "not_loaded"
    assert found(model, source)[0] == found(model.bfloat16().state_dict(), source)[0] == verdict
