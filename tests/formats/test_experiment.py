import re

import numpy as np
import pytest
import torch

import lab
from lab.experiments.format_ranges import fit
from lab.formats import BLOCK_FORMATS, FORMATS
from lab.requests import Formats


def run(**fields):
    return lab.run({"kind": "formats", "candidates": [], **fields})


def rows(result, name):
    return {row[0]: row[1:] for row in result.exhibit(name).rows}


def test_the_scale_that_the_answer_names_cures_the_underflow():
    result = run()
    assert result.verdict == "mismatch"
    assert "fp16 is too narrow" in result.summary()
    assert "2^27 cures" in result.summary()
    assert run(preset="loss_scaling").verdict == "rounding"


@pytest.mark.parametrize("first_scale", [1, 2.0**-20, 3, 2.0**-120])
def test_the_scale_that_is_advised_can_be_typed_in_as_it_stands(first_scale):
    (advised,) = re.findall(r"a scale of (\S+)", run(formats="fp16", scale=first_scale).answer)
    assert run(formats="fp16", scale=advised).verdict == "rounding"


def test_a_format_that_zeroes_many_values_does_not_fit_whatever_its_snr():
    draw = np.random.default_rng(0)
    second_moments = 2 ** draw.normal(-25, 6, 2**14)
    lost = fit(second_moments, FORMATS["fp16"])
    assert lost.snr_db > lost.best_snr_db - 6
    assert (lost.underflow > 0.45, lost.holds) == (True, False)
    assert not fit(np.append(second_moments, np.zeros(2**20)), FORMATS["fp16"]).holds
    bell = draw.normal(size=2**14)
    for format in (FORMATS["e4m3"], FORMATS["e2m1"], *BLOCK_FORMATS.values()):
        assert fit(bell, format).holds, format.name


def test_the_other_presets_show_what_they_say():
    overflows = rows(run(preset="outliers"), "fit")
    assert [name for name, row in overflows.items() if row[1]] == ["e4m3"]
    snr = {name: row[4] for name, row in rows(run(preset="four_bits"), "fit").items()}
    assert snr["e2m1"] < 1 < snr["mxfp4"] < snr["nvfp4"]


def test_shares_of_an_uploaded_tensor_are_counted_after_rounding(tmp_path):
    values = [65519, 65520, 2.0**-25, 2.0**-24, 2.0**-15, 2.0**-14, 0, -1e9, 1, 1, np.nan]
    np.savez(tmp_path / "t.npz", small=[1.0], large=values)
    result = run(file=str(tmp_path / "t.npz"), formats=["fp16"])
    assert rows(result, "fit")["fp16"][1:4] == (20, 10, 20)
    assert "1 of the 11 values of large are NaN or infinite" in result.summary()
    assert result.notes == ("Of the 2 tensors, the charts show large, which fits worst.",)
    assert result.exhibit("distribution")["values"].y.sum() == pytest.approx(90)


@pytest.mark.parametrize(
    "values", [np.zeros(3), np.float32(2), np.arange(5), [1e300, 1e-300], [5e-324]]
)
def test_odd_tensors_give_a_report(values, tmp_path):
    np.save(tmp_path / "t.npy", values)
    result = run(file=str(tmp_path / "t.npy"), formats=["fp64", "e2m1", "nvfp4", "mxint8"])
    assert "nan" not in result.summary()
    result.to_html(tmp_path / "t.html")


def test_a_number_shows_its_neighbours_and_bits():
    nearest, bits, below, above, _, kind = rows(run(formats="fp16"), "number")["fp16"]
    assert (float(nearest), kind) == (float(np.float16(0.1)), "rounded")
    assert bits == "0 01011 1001100110"
    assert float(above) == float(np.nextafter(np.float16(below), np.float16(1)))
    largest = rows(run(formats=["e4m3", "e2m1"], number=448), "number")
    assert largest["e4m3"] == ("448.0", "0 1111 110", "416.0", None, 0, "exact")
    assert largest["e2m1"][-1] == "overflows"


def test_a_sequential_fp16_sum_stalls_where_a_pairwise_one_does_not():
    own = {"base": "fp16-sequential", "name": "mine", "promote_every": 16}
    result = run(candidates=["fp16-sequential", "fp16-pairwise", own])
    errors = {series.label: series.y[-1] for series in result.exhibit("sums_positive").series}
    assert errors["fp16-sequential"] > 0.1 > 1e-3 > max(errors["fp16-pairwise"], errors["mine"])
    assert rows(result, "accumulators")["mine"][0] == "user"
    for report in (result.to_markdown(), result.to_csv()):
        assert "mine, summing" in report
    assert lab.run(result.request).to_dict() == result.to_dict()


def device_data(name):
    a, b = torch.randn(2, 48, 48, generator=torch.Generator().manual_seed(0)).half().float()
    return a, b, lab.matmul(a, b, None, name)


def test_identification_names_those_that_cannot_be_told_apart(tmp_path):
    np.savez(tmp_path / "r.npz", **dict(zip("abd", device_data("h100-fp16"), strict=True)))
    result = run(recording=str(tmp_path / "r.npz"))
    assert "h100-fp16, h200-fp16, b200-fp16, which these data cannot tell" in result.summary()
    assert result.exhibits[0].name == "ranking"


def test_identification_sees_through_a_cast_of_the_result():
    a, b, d = device_data("h100-e5m2")
    result = lab.identify(a, b, d.bfloat16(), candidates=["bf16", "h100-e5m2"])
    assert result.verdict == "rounding"
    assert result.exhibit("ranking").rows[0][:2] == (1, "h100-e5m2")


def test_an_unknown_device_is_inconclusive_until_it_is_described():
    own = lab.Arithmetic(base="h100-fp16", name="mine", unit={"alignment_bits": 20})
    assert lab.identify(*device_data(own)).verdict == "inconclusive"
    assert "those of mine;" in lab.identify(*device_data(own), candidates=["fp16", own]).summary()


def test_bad_requests_name_their_field(tmp_path):
    np.savez(tmp_path / "t.npz", a=np.ones((2, 2)), empty=[])
    path = str(tmp_path / "t.npz")
    for fields, message in (
        ({"formats": ["fp17"]}, "formats: .*Did you mean"),
        ({"candidates": ["t4-bf16"]}, "candidates: .*T4 has"),
        ({"file": path, "tensor": "b"}, "tensor: the file has no 'b'"),
        ({"file": path, "tensor": "empty"}, "no finite value"),
        ({"recording": path}, "recording: the file lacks b and d"),
    ):
        with pytest.raises(lab.LabError, match=message):
            lab.run(Formats(**fields))
    with pytest.raises(lab.LabError, match="must have the shape"):
        lab.identify(np.ones((2, 3)), np.ones((3, 2)), np.ones(4))


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize(("scale", "holds"), [(1e-60, False), (1e-20, True), (1e60, False)])
def test_block_scales_have_a_range_too(name, scale, holds):
    values = scale * np.random.default_rng(0).normal(size=256)
    assert fit(values, BLOCK_FORMATS[name]).holds == holds


def survey(path, **fields):
    quick = {"formats": ["fp16"], "candidates": []}
    return lab.run({"kind": "formats", "file": str(path), **quick, **fields})


def test_a_raw_file_takes_its_dtype_and_shape(tmp_path):
    np.full((2, 32), 1e5, np.float32).tofile(path := tmp_path / "a.bin")
    assert "100% overflow" in survey(path, dtype="fp32", shape="2,32").summary()


def test_every_tensor_of_a_file_must_fit(tmp_path):
    np.savez(path := tmp_path / "a.npz", wide=np.ones(99), hot=np.full(3, 1e5), step=10**6)
    assert "fp16 is too narrow for hot: 100% overflow" in survey(path).summary()
    assert survey(path, tensor="wide")


def test_infinities_are_no_fit(tmp_path):
    np.save(path := tmp_path / "a.npy", np.where(np.arange(100) < 94, np.inf, 1.0))
    result = survey(path)
    assert result.verdict == "inconclusive"
    assert "94 of the 100 values of a are NaN or infinite" in result.summary()
