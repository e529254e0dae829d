import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from lab import LabError
from lab.report import style
from lab.report.planes import Plane
from lab.results import Curves, Result, Series
from tests.app.results import comparison, judged, network, outcome


def traces(figure, name=None):
    return [trace for trace in figure.data if trace.name == name]


def result_of(*exhibits):
    return Result(title="", verdict="rounding", answer="", exhibits=exhibits)


def test_heatmaps_stand_side_by_side_on_one_scale():
    maps = traces(comparison().heatmap("y"))
    assert [trace.xaxis for trace in maps] == ["x", "x2"]
    assert {trace.coloraxis for trace in maps} == {"coloraxis"}


def test_a_slice_shows_its_own_elements_and_the_overview_the_worst_of_all():
    result = comparison()
    error = result.candidate("faulty")["y"].map.measures["error"]
    sliced = traces(result.heatmap("y", "error", at={0: 0, 1: 1}))[1]
    np.testing.assert_array_equal(sliced.customdata, error[0, 1])
    overview = traces(result.heatmap("y", "error", axes=(3, 1)))[1]
    np.testing.assert_array_equal(np.abs(overview.customdata), np.abs(error).max((0, 2)).T)


@given(array_shapes(min_dims=0, max_dims=5, max_side=7), st.integers(1, 8), st.data())
def test_the_worst_element_survives_in_its_place(shape, side, data):
    index = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    cells = np.ones(shape, np.float32)
    cells[index] = -9
    plane = Plane.of(shape)
    picture, (down, across) = plane.cut(cells, (1,) * len(shape), side)
    row, column = plane.position(index)
    assert max(picture.shape) <= side
    assert picture[row // down, column // across] == -9
    assert (picture == -9).sum() == 1


def test_cells_that_are_not_finite_and_flips_have_layers_of_their_own():
    figure = comparison().heatmap("grad(x)")
    (special,) = traces(figure, "NaN or infinite")
    assert np.argwhere(special.z == 1).tolist() == [[7, 9]]
    (flips,) = (trace for trace in figure.data if (trace.name or "").startswith("flip"))
    assert (flips.y.tolist(), flips.x.tolist()) == ([5], [6])


@pytest.mark.parametrize("shape", [(), (5,), (1, 1), (3, 1, 2)])
def test_any_rank_can_be_drawn_even_with_no_error(shape):
    values = np.ones(shape)
    result = Result.of("", [outcome("exact", [judged("y", values, values)])])
    for measure in ("budgets", "error", "relative", "ulps"):
        assert not traces(result.heatmap(measure=measure))[0].customdata.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.heatmap("grad(y)"), r"Did you mean 'grad\(x\)'"),
        (lambda r: r.heatmap(measure="ulp"), "Did you mean 'ulps'"),
        (lambda r: r.heatmap(axes=(1, 1)), "two different axes"),
        (lambda r: r.heatmap(at={0: 2}), "index 2 of axis 0"),
        (lambda r: r.figure("los"), "Did you mean 'loss'"),
    ],
)
def test_a_bad_choice_of_view_is_explained(call, message):
    with pytest.raises(LabError, match=message):
        call(comparison())


def test_a_candidate_keeps_its_colour_in_every_figure_and_beside_new_candidates():
    result = comparison()
    (line,) = traces(result.figure("loss"), "faulty")
    assert line.line.color in result.heatmap().layout.annotations[1].text
    more = style.colours(["sound", "faulty", *"abcdefg"])
    assert more["faulty"] == line.line.color
    assert len(set(more.values())) == len(more)


def test_the_usual_arithmetics_keep_their_colours_beside_each_other():
    labels = [f"{kind}{name}" for kind in ("", "torch-") for name in ("fp32", "fp16", "bf16")]
    together = style.colours(labels)
    assert all(style.colours([label])[label] == together[label] for label in labels)


def test_a_long_curve_is_thinned_but_keeps_its_spike():
    y = np.ones(100_000)
    y[54_321] = 7
    series = [Series(label="a", x=np.arange(y.size), y=y)]
    chart = Curves(name="c", title="", x_label="", y_label="", series=series)
    (line,) = result_of(chart).figure().data
    assert line.y.size <= 4000
    assert line.x[line.y.argmax()] == 54_321


def test_five_hundred_nodes_do_not_overlap_and_the_culprit_is_named():
    figure = result_of(network(500)).figure()
    nodes = [trace for trace in figure.data if "markers" in trace.mode]
    x, y = (np.concatenate([trace[axis] for trace in nodes]) for axis in "xy")
    pixels = x * 900 / np.ptp(x) + 1j * y * (figure.layout.height - 60) / np.ptp(y)
    distances = np.abs(pixels[:, None] - pixels)[np.triu_indices(500, 1)]
    assert distances.min() > 12
    assert [note.text for note in figure.layout.annotations] == ["culprit"]
