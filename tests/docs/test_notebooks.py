"""Every walkthrough runs, and ends on the finding that its text promises."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
FINDINGS = {
    "1_fold_and_quantise": r"Folding is rounding.*each bit is worth [5-7] dB",
    "2_fused_block_in_int16": r"on (1\d|2[0-2]) of 40 seeds, and \1 of those.*40 of 40 rounding",
    "3_smooth_l1_across_frameworks": r"agree only at \[1.0\].*Huber",
    "4_export_resnet18": r"export is rounding.*points at that node: .*epsilon",
    "5_low_precision_training": (
        r"no-master: mismatch.*stochastic: rounding, bf16: rounding.*stall.*is rounding.*a mismatch"
    ),
    "6_test_your_kernel": r"passes in 3 of 3.*fails in 3 of 3",
    "7_add_an_op": r"All 4 candidates are rounding.*mismatch: its sigmoid has a slope of 1.702",
    "8_find_a_ports_bug": r"in blocks.17.attn: .*rotary base were 10,000.*the port is rounding",
    "9_plan_a_quantisation": r"gives 1?\d dB.*planned one gives (3[5-9]|4\d) dB, with 100%",
    "10_one_model_run_another_way": r"layers.1.linear_attn.*temperature of 0.8,.*are 2 times",
    "11_find_a_ggufs_bug": r"layers.0.self_attn.k_proj.weight: row_order. Mended, it is rounding",
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_a_notebook_ends_on_its_finding(path, download, tmp_path, monkeypatch):
    if "resnet18" in path.stem:
        download("timm/resnet18.a1_in1k", "model.safetensors")
    if "ports_bug" in path.stem:
        download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    finding = "".join(output.get("text", "") for output in notebook.cells[-1].outputs)
    print(finding)
    assert re.search(FINDINGS[path.stem], finding)
