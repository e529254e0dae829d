"""transformers' models as they come, through training, export and the ONNX check."""

import copy

import onnx
import pytest
import torch
import transformers
from torch import nn

import lab
from lab.backends.eager import FLOAT32
from lab.training.batches import as_batch, takes_target
from lab.training.passes import run_pass

IDS = torch.randint(1, 32, (2, 8), generator=torch.Generator().manual_seed(0))
PADDED = {"input_ids": IDS, "attention_mask": (torch.arange(8) < torch.tensor([[6], [8]])).long()}
LABELLED = transformers.BatchEncoding(PADDED | {"labels": IDS})
SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1}
    config = transformers.T5Config(**sizes, num_heads=2, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def mixtral():
    torch.manual_seed(0)
    config = transformers.MixtralConfig(**SIZES, num_local_experts=4)
    return transformers.MixtralForCausalLM(config)


def own_loss(output):
    return output.loss


def test_a_model_that_computes_its_own_loss_trains_as_in_a_plain_loop():
    model = llama()
    settings = {"optimiser": torch.optim.SGD, "lr": 0.5, "held_out": LABELLED}
    result = lab.train(model, own_loss, [LABELLED], "torch-fp32", **settings)
    assert result.verdict == "rounding", result.summary()

    optimiser, first = torch.optim.SGD(model.parameters(), lr=0.5), model(**LABELLED).loss
    first.backward()
    optimiser.step()
    assert result.exhibit("loss").series[0].y[0] == first.item()
    after = [series.y[-1] for series in result.exhibit("held_out_loss").series]
    assert after == pytest.approx([model(**LABELLED).loss.item()] * 2, rel=1e-5)


def test_the_default_candidates_keep_a_norm_as_wide_as_the_model_does():
    result = lab.train(llama(), own_loss, [LABELLED])
    assert [each.verdict for each in result.candidates] == ["rounding"] * 2, result.summary()


@pytest.mark.parametrize("make", [llama, t5, mixtral])
def test_a_pass_gives_the_models_own_gradients(make):
    model = make().eval()
    batch = as_batch(LABELLED, takes_target(own_loss))
    done = run_pass(FLOAT32.adopt(model), own_loss, batch, FLOAT32, seed=0)
    model(**LABELLED).loss.backward()
    torch.testing.assert_close(done.gradients, {n: p.grad for n, p in model.named_parameters()})


@pytest.mark.parametrize(
    "loss",
    [lambda out, labels: 0, lambda out, labels=None: 0, lambda *both: 0, nn.MSELoss(), torch.dist],
)
def test_a_loss_with_a_second_argument_still_gets_the_labels(loss):
    batch = as_batch(LABELLED, takes_target(loss))
    assert (len(batch.targets), list(batch.keywords)) == (1, ["input_ids", "attention_mask"])
    assert "labels" in LABELLED


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_a_model_that_returns_a_cache_is_exported_and_checked(exporter, tmp_path):
    model, inputs = llama(), transformers.BatchEncoding(PADDED)
    path = lab.export(model, inputs, tmp_path / "llama.onnx", exporter=exporter)
    graph = onnx.load(path).graph
    assert [port.name for port in graph.input] == list(PADDED)
    first, keys, values = (port.name for port in graph.output)
    assert (first, keys[-14:], values[-16:]) == ("output", ".layers.0.keys", ".layers.0.values")
    result = lab.check_onnx(path, inputs, reference=model)
    assert result.verdict == "rounding", result.summary()


def test_a_file_of_the_logits_alone_is_held_against_a_model_that_returns_more(tmp_path):
    model = llama()
    wrong = copy.deepcopy(model)
    wrong.config.use_cache = False
    wrong.model.layers[0].mlp.up_proj.weight.data *= 1.05
    options = {"exporter": "torchscript", "output_names": ["logits"]}
    path = lab.export(wrong, PADDED, tmp_path / "wrong.onnx", **options)
    result = lab.check_onnx(path, PADDED, reference=model)
    assert result.verdict == "mismatch"
    assert "up_proj" in result.culprit
    statuses = {entry.name: entry.status for entry in result.candidates[0].ledger}
    assert statuses["cache.layers.0.keys"] == "exempt"


def test_an_encoder_decoder_is_exported_with_inputs_out_of_order(tmp_path):
    inputs = {"decoder_input_ids": IDS[:, :4], **PADDED}
    graph = onnx.load(lab.export(t5(), inputs, tmp_path / "t5.onnx")).graph
    assert [port.name for port in graph.input] == list(inputs)
    assert graph.output[-1].name == "encoder_last_hidden_state"
