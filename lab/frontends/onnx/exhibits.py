"""The findings as charts and tables."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from lab.engine.judge.exhibits import SECTION, error_curves
from lab.engine.judge.localise import Finding
from lab.frontends.onnx.loading.graph import Array, Graph, Node
from lab.frontends.onnx.measures import gap
from lab.frontends.onnx.nodes.inspection import stretch_of
from lab.frontends.onnx.nodes.ranking import Cost, ranked_costs
from lab.frontends.onnx.nodes.regions import principal, working_nodes
from lab.results import Exhibit, Network, Table
from lab.results import Node as DrawnNode

_RANKED = 50


def _node(finding: Finding) -> Node:
    stretch = stretch_of(finding)
    return next(
        (node for node in stretch.candidate.nodes if node.name == finding.layer), stretch.node
    )


def exhibits(findings: Sequence[Finding], label: str, seed: int) -> list[Exhibit]:
    if not findings:
        return []
    graph = stretch_of(findings[0]).candidate.graph
    # Sizes and axes are judged too, but they only crowd the pictures unless they are wrong.
    shown = [f for f in findings if f.is_fault or stretch_of(f).tensor in graph.activations]
    tables = [_ranking(findings, seed), _nodes(shown), _unmatched(findings)]
    hover = [f"{f.name} ({_node(f).op})" for f in shown]
    errors = error_curves(shown, "errors", f"Own and inherited error: {label}", "node", hover)
    return [errors, _network(graph, shown), *(t for t in tables if t.rows)]


def coverage_notes(findings: Sequence[Finding]) -> list[str]:
    """What was not matched, and what was not modelled."""
    notes = []
    if findings and (rows := _unmatched(findings).rows):
        lost = sum(row[-1] is None for row in rows)
        notes.append(
            f"Nodes with no match of their own: {len(rows) - lost} judged with a neighbour"
            + (f", and {lost} not judged." if lost else ".")
        )
    fallbacks = stretch_of(findings[0]).runs.reference.fallbacks if findings else ()
    return [*notes, *dict.fromkeys(fallback.note for fallback in fallbacks if fallback.note)]


def _network(graph: Graph, findings: Sequence[Finding]) -> Network:
    by_node: dict[Node, Finding] = {}
    for finding in sorted(findings, key=lambda f: (f.is_fault, f.own)):
        by_node[_node(finding)] = finding
    nodes = [n for n in graph.nodes if n in by_node or n.outputs[0] in graph.activations]
    index = {name: i for i, node in enumerate(nodes) for name in node.outputs}
    parents = [[index[name] for name in node.reads if name in index] for node in nodes]
    drawn = []
    for node, (x, y) in zip(nodes, layout(parents), strict=True):
        found = by_node.get(node)
        module = stretch_of(found).module if found else node.module
        own, verdict = (found.own, found.verdict) if found else (None, None)
        drawn.append(
            DrawnNode(
                name=node.name, op=node.op, module=module, x=x, y=y, value=own, verdict=verdict
            )
        )
    return Network(
        name="network",
        title="The graph, coloured by own error",
        section=SECTION,
        help="A cross marks a node beyond its budget. Small grey ones are judged with the next.",
        value_label="own error",
        nodes=tuple(drawn),
        edges=tuple((parent, child) for child, some in enumerate(parents) for parent in some),
    )


def layout(parents: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    """Each node's depth and lane. A node keeps its deepest parent's lane if that is free."""
    places: list[tuple[int, int]] = []
    busy: dict[int, set[int]] = defaultdict(set)
    for some in parents:
        depth, lane = max(((places[p][0] + 1, -places[p][1]) for p in some), default=(0, 0))
        lane = -lane if len(some) == 1 else 0
        while lane in busy[depth]:
            lane += 1
        busy[depth].add(lane)
        places.append((depth, lane))
    return places


def _ranking(findings: Sequence[Finding], seed: int) -> Table:
    erring = {stretch_of(f).reference_tensor: f for f in findings if f.own and not f.is_dropped}
    errors = {name: error for name, f in erring.items() if (error := _own_error(f)) is not None}
    costs = ranked_costs(stretch_of(findings[0]).runs.reference, errors, seed) if errors else {}
    broken = [name for name, f in erring.items() if f.is_fault and math.isinf(f.own)]
    ranked = {name: Cost(math.inf) for name in broken[:1]}
    ranked |= {name: cost for name, cost in costs.items() if name not in ranked}
    rows = [
        (*_identity(erring[n]), cost.alone, cost.left, erring[n].own) for n, cost in ranked.items()
    ]
    return Table(
        name="ranking",
        title="Layers by what they cost the output",
        section="Ranking",
        help="Mend the top layers, or keep them in higher precision. The cost is how far a layer's "
        "own error alone moves the output, as a share of its RMS. Errors can cancel, so the "
        "costliest are in order of the error that is left if that one layer is restored.",
        columns=("node", "op", "module", "cost", "left if restored", "own error"),
        rows=tuple(rows[:_RANKED]),
    )


def _own_error(finding: Finding) -> Array | None:
    values = finding.region.values()
    if values is None or values[0].shape != values[1].shape or not values[1].is_floating_point():
        return None
    with np.errstate(over="ignore"):
        return gap(values[0].numpy(), values[1].numpy()).astype(np.float32)


def _nodes(findings: Sequence[Finding]) -> Table:
    return Table(
        name="nodes",
        title="Every node",
        section="Nodes",
        help="Errors are RMS, as shares of the RMS of the reference's tensor.",
        columns=(
            "node",
            "op",
            "module",
            "verdict",
            "own error",
            "inherited error",
            "cause",
            "reference tensor",
        ),
        rows=tuple(
            (
                *_identity(f),
                str(f.verdict or "not judged"),
                f.own,
                f.inherited,
                f.causes[0].text if f.is_fault and f.causes else f.excuse,
                stretch_of(f).reference_tensor,
            )
            for f in findings
        ),
    )


def _unmatched(findings: Sequence[Finding]) -> Table:
    rows = []
    for side, pieces in {
        "model": [stretch_of(f).candidate for f in findings],
        "reference": [stretch_of(f).reference for f in findings],
    }.items():
        working = [working_nodes(piece.graph, piece.nodes) for piece in pieces]
        matched = {principal(piece) for piece in pieces if piece.nodes}
        within = {
            n: _node(f).name for f, nodes in zip(findings, working, strict=True) for n in nodes
        }
        everything = working_nodes(pieces[0].graph, pieces[0].graph.nodes)
        rows += [(side, n.name, n.op, within.get(n)) for n in everything if n not in matched]
    return Table(
        name="unmatched",
        title="Nodes with no match of their own",
        section="Nodes",
        help="Folding and fusing leave such nodes. Each is judged as part of the next matched one.",
        columns=("in", "node", "op", "judged with"),
        rows=tuple(rows),
    )


def _identity(finding: Finding) -> tuple[str, str, str]:
    return _node(finding).name, _node(finding).op, stretch_of(finding).module
