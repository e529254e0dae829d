"""The your_model request: the built-in port, models in folders, dumps, and the app's folder."""

import json
import tempfile
from typing import get_args

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import lab
from benchmarks.ports import tiny
from lab.experiments.pretrained import Pretrained
from lab.files import local
from lab.requests import YourModel
from lab.requests.your_model import Bug

IDS = (5, 9, 77, 3, 120, 41, 8, 19, 64, 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    tiny.llama()[0].save_pretrained(root / "llama")
    return root


@pytest.fixture
def in_app(monkeypatch, folder):
    monkeypatch.setenv("LAB_CONFINED", "1")
    monkeypatch.setenv(local.FOLDER, str(folder))


@pytest.mark.parametrize("bug", [bug for bug in get_args(Bug) if bug != "none"])
def test_each_bug_of_the_built_in_port_is_placed_and_named(bug):
    result = lab.run(YourModel(bug=bug))
    assert result.culprit.startswith("blocks.3."), result.summary()
    assert result.causes[0].name == bug


def test_the_error_by_token_shows_that_a_peeking_mask_spares_the_last():
    grid = lab.run(YourModel(bug="causal_offset", prompt="a b c d e f g h")).exhibit("tokens")
    own = grid.panels["own"][grid.rows.index("blocks.3")]
    assert grid.columns == tuple("abcdefgh")
    assert own[-1] < 0.02 < own[:-1].min()
    assert np.delete(grid.panels["own"], grid.rows.index("blocks.3"), 0).max() < 0.02


def test_a_block_is_drawn_over_its_own_name():
    result = lab.run(YourModel())
    axis, (mark,) = result.figure("blocks").layout.xaxis, result.exhibit("blocks").marks
    assert axis.ticktext[axis.tickvals.index(mark.x)] == "blocks.3"


def test_a_token_that_is_part_of_a_character_names_that_character(tmp_path):
    alphabet = {byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    by_bytes = Tokenizer(models.BPE(alphabet, []))
    by_bytes.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    by_bytes.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=by_bytes).save_pretrained(tmp_path)
    transformers.GPT2Config(n_layer=1, n_embd=12).save_pretrained(tmp_path)
    assert Pretrained(str(tmp_path)).tokens("aé", None)[1] == ["a", "part of é", "part of é"]


def test_an_emulation_is_called_one():
    result = lab.run({"kind": "your_model", "preset": "right_port"})
    assert result, result.summary()
    assert [o.execution for o in result.candidates] == ["native", "native", "emulated"]
    assert [s.label for s in result.exhibit("inherited").series][-1] == "emulated h100-bf16"


def test_a_model_in_the_apps_folder_is_compared_in_each_way(in_app):
    ways = {"attentions": ("sdpa", "eager"), "decodings": ("whole", "cached")}
    result = lab.run(YourModel(model="llama", token_ids=IDS, **ways))
    assert result, result.summary()
    assert len({outcome.label for outcome in result.candidates}) == 4
    outputs = {tuple(t.name for t in o.tensors if t.role == "output") for o in result.candidates}
    assert [len(names) for names in outputs] == [1]
    series = result.exhibit("own").series
    layers = {point for each in series for point in zip(each.x, each.hover, strict=True)}
    assert len(layers) == len(dict(layers)) == len({name for _, name in layers})
    assert [path.parent.name for path in local.listing("config.json")] == ["llama"]


def test_dumps_are_judged_against_the_named_model(folder, tmp_path):
    engine = tiny.llama()[0].bfloat16()
    engine.model.layers[1].mlp.act_fn = torch.nn.GELU()
    lab.record(engine, {"input_ids": torch.tensor([IDS])}, dumps := tmp_path / "run.safetensors")
    result = lab.run(YourModel(model=str(folder / "llama"), token_ids=IDS, dumps=str(dumps)))
    assert result.culprit == "model.layers.1.mlp.act_fn"


@pytest.mark.parametrize("field", ["model", "file"])
def test_the_app_opens_nothing_outside_its_folder(in_app, monkeypatch, tmp_path, field):
    for name in (str(tmp_path), f"../{tmp_path.name}"):
        with pytest.raises(lab.LabError, match="outside the folder"):
            lab.run(YourModel(**{field: name}))
    monkeypatch.setenv(local.FOLDER, tempfile.gettempdir())
    with pytest.raises(lab.LabError, match="where uploads are kept"):
        lab.run(YourModel(**{field: str(tmp_path)}))
    monkeypatch.delenv(local.FOLDER)
    with pytest.raises(lab.LabError, match="app --folder"):
        lab.run(YourModel(**{field: str(tmp_path)}))


def test_a_check_file_in_the_apps_folder_is_run(in_app, folder):
    lines = (
        "import torch",
        "candidate, reference = torch.sin, torch.tanh",
        "inputs = torch.rand(64)",
    )
    (folder / "mine.py").write_text("\n".join(lines))
    result = lab.run(request := YourModel(file="mine.py"))
    assert (result.verdict, result.request) == ("mismatch", request.to_dict())


def test_a_models_own_code_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(lab.LabError, match="code of its own"):
        lab.run(YourModel(model=str(tmp_path)))
    assert not (tmp_path / "ran").exists()


def test_what_cannot_run_is_refused_with_its_cause(folder, tmp_path):
    name = str(folder / "llama")
    transformers.LlamaConfig(hidden_size=16384, num_hidden_layers=126).save_pretrained(tmp_path)
    for fields, cause in [
        ({"model": str(tmp_path)}, "GB of memory"),
        ({"model": name, "token_ids": (1, 500)}, "no token 500"),
        ({"model": name}, "tokeni[sz]er"),
        ({"model": name, "token_ids": (1, 2), "decodings": ("cached",)}, "more than 4 tokens"),
        ({"prompt": " "}, "type a few words"),
    ]:
        with pytest.raises(lab.LabError, match=cause):
            lab.run(YourModel(**fields))


def test_a_sweep_runs_an_edited_check_file_again(tmp_path):
    base = {"kind": "your_model", "file": str(path := tmp_path / "mine.py")}
    for function, verdict in (("sin", "mismatch"), ("cos", "rounding")):
        sides = f"candidate, reference = torch.{function}, torch.cos"
        path.write_text(f"import torch\n{sides}\ninputs = torch.rand(64)")
        request = {"kind": "sweep", "base": base, "axes": {"probe": [False]}}
        assert lab.sweep(request, workers=1).verdict == verdict
