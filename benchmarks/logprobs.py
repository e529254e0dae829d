"""`lab.check_logprobs` on SmolLM2-135M: right set-ups and faults, beside trainers' fixed limits.

    python -m benchmarks.logprobs [--tokens 300] [--seed 0]

llama.cpp's server, under $LAB_LLAMA_CPP or on PATH, writes a text on loopback. It samples among the
likeliest tokens, so that every sampler could have made that text. Each set-up then scores it, and
all share the lab's noisy runs in bf16.
"""

import argparse
import copy
import json
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers import TemperatureLogitsWarper as Temperature
from transformers import TopKLogitsWarper as TopK
from transformers import TopPLogitsWarper as TopP

import lab
from benchmarks.measure import show
from lab.frontends.logprobs.judging import judge_side
from lab.frontends.logprobs.measures import MEASURES
from lab.frontends.logprobs.model import LanguageModel
from lab.frontends.logprobs.noise import Scoring
from lab.frontends.logprobs.reading import read_rows
from lab.frontends.logprobs.sequences import line_up
from lab.requests import get_arithmetic
from tests.weights.llama_gguf import llama_program, write_gguf

NAME = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "The ferry left the harbour an hour late because"
LIMITS = [measure for measure in MEASURES if measure.limit]
SERVERS = {  # the type of the GGUF file, and the server's options
    "no flash attention": ("F32", "-fa", "off"),
    "a bf16 cache": ("F32", "-ctk", "bf16", "-ctv", "bf16"),
    "F16 weights": ("F16",),
    "BF16 weights": ("BF16",),
}
LAST = 24  # tokens that each of those scores, since a portable build is slow in 16 bits


def load(dtype=torch.bfloat16, attention="sdpa"):
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype, attn_implementation=attention)


def logits_of(model, ids, **arguments):
    return model(ids, **arguments).logits[0]


def in_chunks(model, ids, size):
    cache, parts = None, []
    for chunk in ids.split(size, dim=1):
        output = model(chunk, cache=cache, use_cache=True)
        cache = output.cache
        parts.append(output.logits[0])
    return torch.cat(parts)


def scores(logits, ids, *warpers):
    """For each token but the first."""
    logits = logits[-ids.shape[1] : -1].float()
    for warper in warpers:
        logits = warper(None, logits)
    return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def emulated(model, ids):
    """The rotary tables are made outside, since the emulation would round their angles to bf16."""
    rotary, positions = model.model.rotary_emb, torch.arange(ids.shape[1])[None]
    tables = rotary(torch.zeros(1), positions)
    with rotary.register_forward_hook(lambda *_: tables), lab.emulate("h100-bf16"):
        return logits_of(model, ids)


def right_setups(model, ids):
    plain = logits_of(model, ids)
    yield "sdpa", scores(plain, ids)
    yield "log-softmax in bf16", plain[:-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    yield "eager attention", scores(logits_of(load(attention="eager"), ids), ids)
    yield "a cache, in chunks of 16", scores(in_chunks(model, ids, 16), ids)
    padded = torch.nn.functional.pad(ids, (5, 0))
    mask = (torch.arange(padded.shape[1]) >= 5).long()[None]
    yield "padded on the left", scores(logits_of(model, padded, attention_mask=mask), ids)
    batch = torch.cat([ids, ids.flip(1)])
    yield "in a batch", scores(logits_of(model, batch), ids)
    packed = {"position_ids": torch.cat([torch.arange(7), torch.arange(ids.shape[1])])[None]}
    both = torch.cat([ids[:, -7:], ids], dim=1)
    yield "packed after another", scores(logits_of(model, both, use_cache=False, **packed), ids)
    yield "fp16", scores(logits_of(load(torch.float16), ids), ids)
    yield "stored in fp16", scores(plain, ids).half()
    yield "with three decimals", scores(plain, ids).double().round(decimals=3)
    hidden = model.model(ids).last_hidden_state[0]
    yield "an fp32 head", scores(hidden.float() @ model.lm_head.weight.float().T, ids)
    wide = load(torch.float32)
    yield "fp32", scores(logits_of(wide, ids), ids)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = logits_of(wide, ids)
    yield "autocast", scores(mixed, ids)
    yield "an emulated H100", scores(emulated(wide, ids), ids)
    yield "the last 32 tokens alone", scores(plain, ids)[-32:]


def faults(model, ids):
    """Each with the cause that names it. A wrong activation has none that log-probs could show."""
    plain = logits_of(model, ids)
    yield "temperature 0.95", "temperature", scores(plain, ids, Temperature(0.95))
    yield "top-k 50", "top_k", scores(plain, ids, TopK(50))
    yield "top-p 0.95", "top_p", scores(plain, ids, TopP(0.95))
    both = Temperature(0.7), TopP(0.9)
    yield "temperature 0.7 and top-p 0.9", "temperature", scores(plain, ids, *both)
    yield "temperature 1.05 on the log-probs", "temperature", scores(plain, ids) / 1.05
    yield "shifted by one", "shift", torch.nn.functional.pad(scores(plain, ids)[1:], (0, 1))
    rest = ids[:, 1:]
    yield "no first token", "missing_first_token", scores(logits_of(model, rest), rest)
    doubled = torch.cat([ids[:, :1], ids], dim=1)
    yield "the first token twice", "doubled_first_token", scores(logits_of(model, doubled), ids)
    positions = torch.arange(ids.shape[1])
    jump = {"position_ids": (positions + 8 * (positions >= ids.shape[1] // 2))[None]}
    jump["attention_mask"] = torch.ones_like(ids)
    yield "positions jump by 8 halfway", "from_position", scores(logits_of(model, ids, **jump), ids)
    other = copy.deepcopy(model)
    other.model.layers[17].mlp.act_fn = torch.nn.GELU()
    yield "GELU for SiLU in one block", None, scores(logits_of(other, ids), ids)


def judged(name, logprobs, ids, scoring):
    """The outcome, and for each trainer whether its limit is passed."""
    batch = line_up({"engine": read_rows(logprobs, "logprobs")}, ids, None, None)
    outcome, actual, expected, _ = judge_side("engine", batch, scoring)
    finite = actual.isfinite()
    values = [float(measure.of(actual[finite], expected[finite])) for measure in LIMITS]
    use, cause = outcome.tensors[0].budget, "".join(map(str, outcome.causes[:1]))
    used = f"worst {use.worst:.2f}, RMS {use.rms:.2f}, bias {outcome.figures['Bias / limit']:.2f}"
    usual = ", ".join(f"{value:.4f}" for value in values)
    print(f"  {name:<34} {outcome.verdict:<9} {used}; {usual}; {cause}", flush=True)
    return outcome, [value > m.limit for value, m in zip(values, LIMITS, strict=True)]


def ask(port, path, body=None):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        return json.load(connection.getresponse())


@contextmanager
def llama_server(gguf, *options):
    """Gives a function from a request to its completion."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [llama_program("llama-server"), "-m", gguf, "--host", "127.0.0.1", "--offline"]
    command += ["--port", str(port), "-t", str(torch.get_num_threads()), "-c", "1024", "-np", "1"]
    command += ["--no-warmup"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, *options], **quiet) as server:
        try:
            health = {}
            while server.poll() is None and health.get("status") != "ok":
                time.sleep(0.2)
                with suppress(OSError):
                    health = ask(port, "/health")
            yield partial(ask, port, "/completion")
        finally:
            server.kill()


def llama_cpp(model, tokenizer, tokens, seed):
    """The text's ids, each right set-up's log-probs, and those that come after the sampler."""
    prompt = tokenizer(PROMPT).input_ids
    request = {"prompt": prompt, "n_predict": tokens - len(prompt), "n_probs": 1, "seed": seed}
    request |= {"samplers": ["top_k", "top_p"], "top_k": 40, "top_p": 0.85, "ignore_eos": True}
    request |= {"return_tokens": True, "cache_prompt": False}
    with tempfile.TemporaryDirectory() as folder:
        files = {
            type: write_gguf(Path(folder, f"{type}.gguf"), model, type, tokenizer=tokenizer)
            for type in ("F32", "F16", "BF16")
        }
        with llama_server(files["F32"]) as complete:
            raw, sampled = complete(request), complete(request | {"post_sampling_probs": True})
        ids, right = prompt + raw["tokens"], {"llama.cpp": raw}
        for name, (type, *options) in SERVERS.items():
            with llama_server(files[type], *options) as complete:
                last = range(len(ids))[-LAST:]
                right[f"llama.cpp, {name}"] = [forced(complete, ids, t) for t in last]
    return torch.tensor([ids]), right, sampled


def forced(complete, ids, position):
    """The server scores no prompt, so a bias makes it take the token. Its log-prob stays raw."""
    request = {"prompt": ids[:position], "n_predict": 1, "n_probs": 1, "temperature": 0}
    answer = complete(request | {"logit_bias": [[ids[position], 100]], "samplers": ["top_k"]})
    return answer["completion_probabilities"][0]


def report(model, ids, served, sampled, scoring):
    print(f"Budgets used; {', '.join(measure.trainer for measure in LIMITS)}; cause")
    setups = [*served.items(), *right_setups(model, ids)]
    right = [judged(name, values, ids, scoring) for name, values in setups]
    wrong, named = [], []
    real = "llama.cpp, after its sampler", "top_k", sampled
    for name, cause, values in (*faults(model, ids), real):
        wrong.append(judged(name, values, ids, scoring))
        named.append([each.name for each in wrong[-1][0].causes[:1]] == [cause])
    alarms = sum(outcome.verdict != "rounding" for outcome, _ in right)
    caught = sum(outcome.verdict == "mismatch" for outcome, _ in wrong)
    show(f"Alarms on {len(right)} right set-ups", alarms, at_most=0)
    show(f"Faults caught, of {len(wrong)}", caught, at_least=len(wrong))
    show(f"Faults named, of {len(wrong)}", sum(named), at_least=0.9 * len(wrong))
    for index, measure in enumerate(LIMITS):
        for what, cases in {"alarms on right set-ups": right, "faults caught": wrong}.items():
            show(f"{measure.trainer}'s limit: {what}", sum(over[index] for _, over in cases))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--tokens", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.tokens <= LAST:
        parser.error(f"--tokens must be more than {LAST}")
    if not llama_program("llama-server"):
        parser.error("there is no llama-server under $LAB_LLAMA_CPP or on PATH")
    model, tokenizer = load(), AutoTokenizer.from_pretrained(NAME)
    ids, served, sampled = llama_cpp(model, tokenizer, options.tokens, options.seed)
    scoring = Scoring(LanguageModel(model), ids.tolist(), get_arithmetic("bf16"))
    report(model, ids, served, sampled, scoring)


if __name__ == "__main__":
    main()
