"""`lab.check` on GGUF files, in real llama.cpp."""

import copy
import subprocess

import pytest
import torch
from click.testing import CliRunner

import lab
from lab.cli.check import check as command
from lab.frontends.llama_cpp.program import find_build
from tests.weights import llama_gguf as g
from tests.weights.test_computation import RIGHT, found


@pytest.fixture(scope="module")
def llama():
    return g.tiny_llama(tied=True), torch.randint(3, g.VOCABULARY, (1, 12))


@pytest.fixture
def llama_cpp():
    try:
        find_build()
    except lab.LabError:
        pytest.skip("llama.cpp is not installed")


@pytest.fixture
def run_gguf(llama_cpp, llama, tmp_path):
    def run(type, **faults):
        return lab.check(g.write_gguf(tmp_path / "model.gguf", llama[0], type, **faults), *llama)

    return run


@pytest.mark.parametrize("type", ["F16", "Q5_1"])
def test_a_right_file_passes_in_llama_cpp_with_every_node_judged(run_gguf, type):
    result = run_gguf(type)
    assert found(result) == RIGHT
    assert {entry.status for entry in result.ledger} == {"judged"}
    assert {"Qcur-1#2", "Kcur-1#2", "ffn_out-1"} <= {entry.name for entry in result.ledger}


@pytest.mark.usefixtures("llama_cpp")
def test_an_offset_meets_an_outlier_that_its_weights_ignore(tmp_path):
    model = g.tiny_llama(1)
    block = model.model.layers[0]
    block.post_attention_layernorm.weight.data[5] = 100
    for layer in (block.mlp.gate_proj, block.mlp.up_proj):
        layer.weight.data[:, 5] = 0
    path = g.write_gguf(tmp_path / "model.gguf", model, "Q5_1")
    assert found(lab.check(path, model, torch.arange(3, 15)[None])) == RIGHT


@pytest.mark.parametrize(
    ("key", "value", "culprit", "cause"),
    [
        ("llama.rope.freq_base", 1e5, "Qcur-0#2", "rotary_base"),
        ("llama.attention.layer_norm_rms_epsilon", 1e-5, "norm-0", "epsilon"),
    ],
)
def test_a_fault_in_the_metadata_names_its_key(run_gguf, key, value, culprit, cause):
    result = run_gguf("Q4_0", metadata={key: value})
    assert found(result) == ("mismatch", culprit, cause)
    assert key in result.summary()


@pytest.mark.usefixtures("llama_cpp")
def test_a_wrong_setting_counts_though_the_prompt_does_not_reach_it(llama, tmp_path):
    key = "llama.rope.freq_base"
    path = g.write_gguf(tmp_path / "model.gguf", llama[0], metadata={key: 1e5})
    assert found(lab.check(path, llama[0], llama[1][:, :1])) == ("mismatch", key, "rotary_base")


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("is_rounded_first", [True, False])
def test_a_reference_in_bf16_is_no_fault_of_the_file(tmp_path, is_rounded_first):
    model, ids = g.tiny_llama(1), torch.arange(3, 15)[None]
    reference = copy.deepcopy(model).bfloat16()
    source = reference if is_rounded_first else model
    result = lab.check(g.write_gguf(tmp_path / "right.gguf", source, "Q8_0"), reference, ids)
    assert found(result) == RIGHT
    assert "inv_freq" in result.summary()
    assert any(e.allowance == "rounded_reference" for e in result.ledger) != is_rounded_first
    path = g.write_gguf(tmp_path / "wrong.gguf", source, metadata={"llama.rope.freq_base": 1.01e4})
    assert found(lab.check(path, reference, ids)) == ("mismatch", "Qcur-0#2", "rotary_base")


@pytest.mark.usefixtures("llama_cpp")
def test_a_rounded_table_that_cannot_be_rebuilt_is_named(tmp_path):
    model = g.tiny_llama(1).bfloat16()
    path = g.write_gguf(tmp_path / "model.gguf", model)
    del model.model.rotary_emb.config
    assert "inv_freq" in lab.check(path, model, torch.arange(3, 15)[None]).summary()


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("is_file_padded", [True, False])
def test_a_padded_vocabulary_is_judged_on_the_shared_rows(tmp_path, is_file_padded):
    model, ids = g.tiny_llama(1), torch.arange(3, 15)[None]
    padded = copy.deepcopy(model)
    padded.resize_token_embeddings(384)
    source, reference = (padded, model) if is_file_padded else (model, padded)
    result = lab.check(g.write_gguf(tmp_path / "right.gguf", source, "Q8_0"), reference, ids)
    assert found(result) == RIGHT
    assert sum(entry.name.endswith("[320:384]") for entry in result.ledger) == 2
    source.lm_head.weight.data[319] *= 1.1
    path = g.write_gguf(tmp_path / "wrong.gguf", source, "Q8_0")
    assert found(lab.check_weights(path, reference))[:2] == ("mismatch", "lm_head.weight")


def test_a_fault_in_a_tensor_has_its_gguf_name(run_gguf):
    name = "blk.1.ffn_up.weight"
    result = run_gguf("Q8_0", before=lambda tensors: tensors.update({name: tensors[name] * 1.04}))
    assert found(result) == ("mismatch", "model.layers.1.mlp.up_proj.weight", "scale")
    assert name in result.summary()


@pytest.mark.usefixtures("llama_cpp")
def test_unscaled_rotary_frequencies_name_the_missing_tensor(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    model = g.tiny_llama(1, rope_parameters=rope)
    path = g.write_gguf(tmp_path / "model.gguf", model, "Q8_0")
    for ids in torch.randint(3, g.VOCABULARY, (2, 1, 6)):
        result = lab.check(path, model, ids)
        assert found(result) == ("mismatch", "Qcur-0#2", "rotary_scaling")
        assert "rope_freqs.weight" in result.summary()


@pytest.mark.usefixtures("llama_cpp")
def test_the_last_node_is_the_output_however_wrong(tmp_path):
    model = g.tiny_llama(1, intermediate_size=g.VOCABULARY)
    path = g.write_gguf(tmp_path / "model.gguf", model, before=lambda t: t.pop("output.weight"))
    result = lab.check(path, model, torch.arange(3, 15)[None])
    assert found(result)[:2] == ("mismatch", "result_output")


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("name", ["logits.gguf", "llamacpp-model.bin"])
def test_the_logits_files_of_the_stock_programs(llama, tmp_path, name):
    model, ids = llama[0], torch.tensor([[1, *(byte + 3 for byte in "▁ferry".encode())]])
    path, logits = g.write_gguf(tmp_path / "model.gguf", model, "F32"), tmp_path / name
    command = ["llama-debug", "--save-logits", "--logits-output-dir", tmp_path]
    program, *options = ["llama-results", "--output", logits] if "gguf" in name else command
    options += ["-m", path, "-p", "ferry", "-t", "1"]
    subprocess.run([g.llama_program(program), *options], check=True, capture_output=True)
    assert lab.check(logits, model, ids, weights=path if "bin" in name else None)
    assert not lab.check(logits, lambda ids: 1.02 * model(ids).logits, ids)
    with pytest.raises(lab.LabError, match="token ids"):
        lab.check(logits, model, ids.flip(1))


def test_the_command_and_the_page_run_a_file_against_a_folder(run_gguf, llama, tmp_path):
    source, ids = tmp_path / "source", llama[1][0].tolist()
    (model := copy.deepcopy(llama[0]).bfloat16()).save_pretrained(source)
    path = str(g.write_gguf(tmp_path / "model.gguf", model, "Q8_0"))
    ran = CliRunner().invoke(command, [path, "--reference", str(source), "--token-ids", str(ids)])
    assert ran.exit_code == 0, ran.output
    request = {"kind": "your_model", "model": str(source), "token_ids": ids, "dumps": path}
    assert found(lab.run(request)) == RIGHT


def test_a_file_that_llama_cpp_refuses_gives_its_complaint(run_gguf):
    with pytest.raises(lab.LabError, match="cannot run"):
        run_gguf("F16", metadata={"llama.block_count": 3})


def test_without_llama_cpp_it_says_what_needs_none(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_LLAMA_CPP", str(tmp_path))
    with pytest.raises(lab.LabError, match="check_weights"):
        lab.check(g.write_gguf(tmp_path / "model.gguf", llama[0]), *llama)


@pytest.mark.skipif(not g.llama_program("llama-quantize"), reason="llama.cpp is not installed")
def test_a_token_beyond_the_vocabulary_is_named(tmp_path):
    model = g.tiny_llama(1)
    with pytest.raises(lab.LabError, match="0 to 319, and the prompt has 320"):
        lab.check(g.write_gguf(tmp_path / "m.gguf", model), model, torch.tensor([[3, 320]]))


@pytest.mark.usefixtures("llama_cpp")
def test_one_token_is_refused_for_a_model_with_biases(llama, tmp_path):
    model, ids = llama

    def add_bias(tensors):
        tensors["blk.0.attn_q.bias"] = torch.zeros(64).numpy()

    path = g.write_gguf(tmp_path / "m.gguf", model, before=add_bias)
    with pytest.raises(lab.LabError, match="two or more"):
        lab.check(path, model, ids[:, :1])
