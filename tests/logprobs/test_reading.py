"""Every form of the same log-probs is read alike, and bad input gets a message."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import lab
from lab.cli.commands import app
from lab.frontends.logprobs.reading import read_rows
from lab.frontends.logprobs.sequences import line_up
from lab.results import ColouredText, Passage, Result
from tests.logprobs.engine import Temperature, llama, sampled, scored

PROMPT, REPLY, VALUES = [5, 6], [7, 8, 9], [-0.5, -1.5, -2.5]
IDS = PROMPT + REPLY
ENTRIES = [{"id": t, "token": "x", "logprob": v} for t, v in zip(REPLY, VALUES, strict=True)]
MAPS = [{"1": {"logprob": -0.1}, str(e["id"]): {"logprob": e["logprob"]}} for e in ENTRIES]
TRIPLES = [[entry["logprob"], entry["id"], None] for entry in ENTRIES]
OBJECTS = [{entry["id"]: SimpleNamespace(logprob=entry["logprob"])} for entry in ENTRIES]
SPELT = {"token_logprobs": VALUES, "tokens": [f"token_id:{token}" for token in REPLY]}
LATE = {
    "output_ids": REPLY,
    "meta_info": {
        "prompt_tokens": 2,
        "input_token_logprobs": [[None, 6, None]],
        "output_token_logprobs": TRIPLES,
    },
}
FORMS = {
    "array": (np.array([VALUES]), np.array([IDS])),
    "bf16 tensor": (torch.tensor(VALUES).bfloat16(), torch.tensor(IDS)),
    "blanks": ([[None, None, *VALUES]], {"input_ids": [IDS]}),
    "llama.cpp": ({"tokens": REPLY, "completion_probabilities": ENTRIES}, PROMPT),
    "llama.cpp, all ids": ([{"completion_probabilities": ENTRIES}], [IDS]),
    "chat": ({"choices": [{"logprobs": {"content": ENTRIES}}]}, PROMPT),
    "completion": ({"choices": [{"logprobs": SPELT, "prompt_token_ids": PROMPT}]}, None),
    "vLLM's maps": (MAPS, IDS),
    "vLLM's prompt": ({"choices": [{"prompt_logprobs": [None, None, *MAPS]}]}, IDS),
    "vLLM's objects": (
        SimpleNamespace(
            prompt_token_ids=PROMPT, outputs=[SimpleNamespace(token_ids=REPLY, logprobs=OBJECTS)]
        ),
        None,
    ),
    "SGLang": ({"meta_info": {"output_token_logprobs": TRIPLES}}, PROMPT),
    "SGLang's prompt": (
        {"meta_info": {"input_token_logprobs": [[None, 5, None], [None, 6, None], *TRIPLES]}},
        None,
    ),
    "SGLang, from the prompt's last token": (LATE, PROMPT),
    "the same, with all ids": (LATE, IDS),
    "the same, with no count": ({"meta_info": LATE["meta_info"] | {"prompt_tokens": 0}}, PROMPT),
    "a prompt padded on the right": (
        ENTRIES,
        {"input_ids": [*PROMPT, 0], "attention_mask": [1, 1, 0]},
    ),
    "SGLang's prompt, beside padded ids": (
        {"input_token_logprobs": [[None, 5, None], [None, 6, None], *TRIPLES]},
        {"input_ids": [0, *IDS, 0], "attention_mask": [0, 1, 1, 1, 1, 1, 0]},
    ),
}


def batch_of(logprobs, ids, mask=None, pad=None):
    return line_up({"engine": read_rows(logprobs, "logprobs")}, ids, mask, pad)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_tokens_and_values(form):
    batch = batch_of(*FORMS[form])
    assert batch.contexts == [IDS]
    assert batch.values("engine")[batch.scored["engine"]].tolist() == VALUES


def test_a_token_that_llama_cpp_does_not_list_is_still_read():
    batch = batch_of({"completion_probabilities": ENTRIES[::2], "tokens": REPLY}, PROMPT)
    assert (batch.contexts, batch.lines[0].judged("engine")) == ([IDS], [2, 4])


def test_ragged_rows_score_their_last_tokens():
    batch = batch_of([VALUES, torch.tensor(VALUES[:1])], [IDS, PROMPT])
    assert [batch.places[i] for i in batch.scored["engine"].nonzero()] == [
        (0, 2),
        (0, 3),
        (0, 4),
        (1, 1),
    ]


PADDED = [[5, 6, 7, 0, 0], IDS]
ATTENDED = {"input_ids": PADDED, "attention_mask": [[1, 1, 1, 0, 0], [1] * 5]}


@pytest.mark.parametrize(
    ("logprobs", "ids", "mask", "columns"),
    [
        ([VALUES[:1], VALUES], ATTENDED, None, [[2], [2, 3, 4]]),
        ([VALUES[:1], VALUES], ATTENDED, [[1], [1, 0, 1]], [[2], [2, 4]]),
        ([VALUES[:1], VALUES], PADDED, [[0, 0, 1, 0, 0], [0, 0, 1, 1, 1]], [[2], [2, 3, 4]]),
        ([VALUES[:2]] * 2, ATTENDED, [[0, 1, 1, 0, 0], [0, 0, 0, 1, 1]], [[1, 2], [3, 4]]),
        ([VALUES] * 2, ATTENDED, [[1, 0, 0], [1, 1, 1]], [[2], [2, 3, 4]]),
        ([VALUES] * 2, ATTENDED, [[0, 0, 1, 0, 0], [0, 0, 1, 1, 1]], [[2], [2, 3, 4]]),
    ],
)
def test_rows_without_padding_end_at_the_last_real_token(logprobs, ids, mask, columns):
    lines = batch_of(logprobs, ids, mask).lines
    assert [line.judged("engine") for line in lines] == columns
    assert lines[0].scores["engine"][columns[0][0]].value == VALUES[0]


@pytest.mark.parametrize(
    ("logprobs", "ids", "mask", "missing"),
    [
        (VALUES[1:], IDS, [0, 0, 1, 1, 1], "token 2"),
        ({"output_ids": REPLY, "output_token_logprobs": TRIPLES[:2]}, PROMPT, None, "token 4"),
        ({"tokens": REPLY, "completion_probabilities": ENTRIES[1:]}, PROMPT, None, "token 2"),
        ({"logprobs": SPELT | {"token_logprobs": VALUES[:2]}}, PROMPT, None, "token 4"),
    ],
)
def test_a_token_that_should_have_a_logprob_is_open(logprobs, ids, mask, missing):
    entries = batch_of(logprobs, ids, mask).entries("engine")
    assert [entry.name for entry in entries if entry.status == "open"] == [missing]


@pytest.mark.parametrize(
    ("ids", "mask", "context"),
    [
        ([5, 6, 7, 8], [0, 0, 1, 1], [5, 6, 7, 8]),
        ([0, 0, 7, 8], [0, 0, 1, 1], [7, 8]),
        ([0, 0, 6, 7, 8, 0], [0, 0, 0, 1, 1, 0], [6, 7, 8]),
        ([3, 6, 7, 8], [0, 1, 1, 1], [6, 7, 8]),
        ({"input_ids": [0, 0, 7, 8], "attention_mask": [1, 1, 1, 1]}, [0, 0, 1, 1], [0, 0, 7, 8]),
    ],
)
def test_a_masked_prompt_is_read_and_padding_is_not(ids, mask, context):
    assert batch_of([-1.0] * len(mask), ids, mask, pad=3).contexts == [context]


def test_any_ids_are_padding_under_a_mask_that_counts_a_first_token():
    batch = batch_of([VALUES] * 2, [IDS] * 2, [[1] * 5, [0, 0, 1, 1, 1]])
    assert batch.contexts == [IDS, REPLY]


@pytest.mark.parametrize(
    ("logprobs", "ids", "mask", "named"),
    [
        (np.zeros((1, 5, 9)), IDS, None, "shape"),
        ("text", IDS, None, "logprobs"),
        ({"error": "busy"}, IDS, None, "no log-prob"),
        ({"completion_probabilities": ENTRIES, "tokens_predicted": 4}, IDS, None, "return_tokens"),
        ([], IDS, None, "no log-prob"),
        (VALUES, None, None, "input_ids"),
        (LATE, None, None, "input_ids"),
        (LATE, PROMPT[1:], None, "prompt has 2 tokens"),
        ({"logprobs": torch.tensor(VALUES)}, IDS, None, "logprobs"),
        ({"output_token_logprobs": TRIPLES, "completion_tokens": 4}, PROMPT, None, "3 of its 4"),
        (VALUES, PROMPT, None, "3 log-probs for 2"),
        (VALUES, [1.5, 2, 3], None, "input_ids"),
        (VALUES, [IDS, IDS], None, "2 sequences"),
        (VALUES, IDS, [0] * 5, "counts"),
        (VALUES, IDS, [1, 1], "mask"),
        (ENTRIES, [5, 7, 8, 9, 4], None, "other ids"),
        (MAPS, [5, 6, 7, 8, 4], None, "token 4"),
    ],
)
def test_bad_input_is_refused_by_its_cause(logprobs, ids, mask, named):
    with pytest.raises(lab.LabError, match=named):
        batch_of(logprobs, ids, mask)


def test_the_command_reads_a_models_folder_and_a_saved_batch(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path / "model")
    ids = sampled(model, rows=1, length=20)
    parts = {"rollout_log_probs": scored(model, ids, Temperature(0.5)), "input_ids": ids}
    torch.save(parts | {"old_log_probs": scored(model, ids)}, tmp_path / "batch.pt")
    arguments = [tmp_path / "batch.pt", "--model", tmp_path / "model", "--save", tmp_path / "a.lab"]
    assert CliRunner().invoke(app, ["logprobs", *map(str, arguments)]).exit_code == 1
    result = lab.load(tmp_path / "a.lab")
    assert [outcome.verdict for outcome in result.candidates] == ["mismatch", "rounding"]
    assert result.causes[0].estimate == pytest.approx(0.5, rel=0.03)
    assert len(result.exhibit("tokens").passages[0].tokens) == 20


@pytest.mark.parametrize("row", [list, torch.tensor])
def test_a_ragged_batch_is_read_alike_from_a_dict_and_from_a_file(tmp_path, row):
    batch = {
        "tokens": [row(IDS), row(IDS[:-1])],
        "rollout_log_probs": [row(VALUES), row(VALUES[:-1])],
        "log_probs": [row(VALUES), row(VALUES[:-1])],
    }
    torch.save(batch | {"step": 3}, path := tmp_path / "batch.pt")
    for result in lab.check_logprobs(batch), lab.run({"kind": "logprobs", "logprobs": str(path)}):
        assert (result.verdict, result.candidates[0].tensors[0].shape) == ("inconclusive", (5,))


def test_answers_in_json_lines_are_one_sequence_each(tmp_path):
    answer = json.dumps({"tokens": REPLY, "completion_probabilities": ENTRIES})
    (tmp_path / "a.jsonl").write_text(f"{answer}\r\n\r\n{answer}\r\n", encoding="utf-8-sig")
    path = str(tmp_path / "a.jsonl")
    result = lab.run({"kind": "logprobs", "logprobs": path, "trainer": path})
    assert (result.verdict, result.candidates[0].tensors[0].shape) == ("inconclusive", (4,))


def test_tokens_stay_text_in_a_report():
    hostile = "</script><b>%{x}$"
    passage = Passage(label=hostile, tokens=(hostile, "\n"), shares=[np.inf, np.nan])
    text = ColouredText(name="tokens", title="Tokens", passages=(passage,))
    result = Result(title="", verdict="mismatch", answer="", exhibits=(text,))
    judged, others = result.figure().data
    assert (judged.text, others.text) == (("&lt;/script&gt;&lt;b&gt;&#37;{x}&#36;",), ("\\n",))
    assert hostile not in result.to_html()


def chat(*replies, finish="length", **fields):
    choices = [{"logprobs": {"content": reply}, "finish_reason": finish} for reply in replies]
    return {"choices": choices, **fields}


def test_one_prompt_serves_all_the_choices_of_its_answer():
    assert batch_of(chat(ENTRIES, ENTRIES[:2]), PROMPT).contexts == [IDS, IDS[:4]]
    answers = [chat(ENTRIES, ENTRIES), chat(ENTRIES)]
    assert batch_of(answers, [PROMPT, [4]]).contexts == [IDS, IDS, [4, *REPLY]]
    with pytest.raises(lab.LabError, match="1 sequences"):
        batch_of(answers, PROMPT)


def test_an_answer_must_list_the_tokens_that_its_usage_counts():
    assert batch_of(chat(ENTRIES, ENTRIES, usage={"completion_tokens": 6}), PROMPT)
    assert batch_of(chat(ENTRIES, finish="stop", usage={"completion_tokens": 4}), PROMPT)
    echo = {"choices": [{"logprobs": {"token_logprobs": [None, -1.0, *VALUES]}}]}
    assert batch_of(echo | {"usage": {"prompt_tokens": 2, "completion_tokens": 3}}, IDS)
    for answer in chat(ENTRIES), echo:
        with pytest.raises(lab.LabError, match="usage"):
            batch_of(answer | {"usage": {"prompt_tokens": 2, "completion_tokens": 4}}, IDS)


@pytest.mark.parametrize(
    ("engine", "trainer", "missing"),
    [
        (VALUES, VALUES[2:], ["tokens 2 to 3"]),
        (VALUES[2:], VALUES, []),
        ({"input_token_logprobs": [[-1.0, 6, None]], "output_token_logprobs": TRIPLES}, VALUES, []),
    ],
)
def test_the_trainer_must_score_what_the_engine_generated(engine, trainer, missing):
    sides = {"engine": read_rows(engine, ""), "trainer": read_rows(trainer, "")}
    batch = line_up(sides, IDS, None, None)
    assert [e.name for side in sides for e in batch.entries(side) if e.status == "open"] == missing


@pytest.mark.parametrize(("count", "error"), [(2, 0), (2, 3), (6, 0), (6, 3)])
def test_replies_of_one_length_end_before_the_padding_of_their_ids(count, error):
    model = llama()
    ids = sampled(model, rows=2, length=16)
    values, attention = scored(model, ids), torch.ones_like(ids)
    attention[1, -4:] = 0
    rows = [values[0, -count:].tolist(), (values[1, -4 - count : -4] - error).tolist()]
    result = lab.check_logprobs(rows, model, {"input_ids": ids, "attention_mask": attention})
    assert result.verdict == ("mismatch" if error else "rounding"), result


def test_padded_log_probs_may_come_with_ragged_ids(tmp_path):
    model = llama()
    ids = sampled(model, rows=2, length=16)
    mask = torch.tensor([[1] * 8, [1] * 5 + [0] * 3])
    values = scored(model, ids)[:, -8:] * mask
    batch = {"tokens": [ids[0], ids[1, :-3]], "logprobs": values, "loss_masks": mask}
    torch.save(batch, tmp_path / "batch.pt")
    assert lab.check_logprobs(tmp_path / "batch.pt", model)
