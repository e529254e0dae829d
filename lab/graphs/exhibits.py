"""The findings as charts and tables."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from lab.graphs.findings import Finding
from lab.graphs.graph import Graph, Node
from lab.graphs.ranking import Cost, ranked_costs
from lab.graphs.regions import principal, working_nodes
from lab.results import Curves, Exhibit, Mark, Network, Series, Table, TensorDiff
from lab.results import Node as DrawnNode

_SECTION = "Along the network"
_RANKED = 50


def node_tensors(findings: Sequence[Finding], taken: Sequence[str]) -> list[TensorDiff]:
    """Each node's own error, under the node's name unless that is already in use."""
    uses = Counter(taken)
    tensors = []
    for finding in findings:
        name = finding.node.name
        uses[name] += 1
        unique = name if uses[name] == 1 else f"{name} ({uses[name]})"
        tensors.append(finding.diff.model_copy(update={"name": unique, "role": "node"}))
    return tensors


def exhibits(findings: Sequence[Finding], label: str, seed: int) -> list[Exhibit]:
    if not findings:
        return []
    graph = findings[0].region.theirs.graph
    # Sizes and axes are judged too, but they only crowd the pictures unless they are wrong.
    shown = [f for f in findings if f.is_flagged or f.region.tensor in graph.activations]
    tables = [_ranking(findings, seed), _nodes(shown), _unmatched(findings)]
    return [_errors(shown, label), _network(graph, shown), *(t for t in tables if t.rows)]


def coverage_notes(findings: Sequence[Finding]) -> list[str]:
    """What was not matched, and what was not modelled."""
    notes = []
    if findings and (rows := _unmatched(findings).rows):
        lost = sum(row[-1] is None for row in rows)
        notes.append(
            f"Nodes with no match of their own: {len(rows) - lost} judged with a neighbour"
            + (f", and {lost} not judged." if lost else ".")
        )
    ways = defaultdict(set)
    for node, way in findings[0].region.ours.interpreter.fallbacks.items() if findings else ():
        ways[way].add(node.op)
    return notes + [
        f"The rounding inside {', '.join(sorted(ops))} is not modelled: it ran in {way}."
        for way, ops in ways.items()
    ]


def _errors(findings: Sequence[Finding], label: str) -> Curves:
    def series(name: str, values: list[float], style: str) -> Series:
        y = np.array(values, np.float64)
        return Series.model_validate(
            {
                "label": name,
                "x": np.arange(len(y)),
                "y": np.where((y > 0) & np.isfinite(y), y, np.nan),
                "style": style,
                "hover": tuple(f"{f.node.name} ({f.node.op})" for f in findings),
            }
        )

    flagged = [Mark(label=f.node.name, x=i) for i, f in enumerate(findings) if f.is_flagged]
    return Curves(
        name="errors",
        title=f"Own and inherited error: {label}",
        section=_SECTION,
        help="Own error is what a node adds to the inputs that it really received; inherited error "
        "comes from earlier nodes. A fault is a leap in own error. Exact nodes have no point.",
        x_label="node, in order of execution",
        y_label="RMS error / RMS of the tensor",
        y_scale="log",
        series=(
            series("own", [f.own for f in findings], "points"),
            series("inherited", [f.inherited for f in findings], "line"),
        ),
        marks=tuple(flagged[:1]),
    )


def _network(graph: Graph, findings: Sequence[Finding]) -> Network:
    by_node: dict[Node, Finding] = {}
    for finding in sorted(findings, key=lambda f: (f.is_flagged, f.own)):
        by_node[finding.node] = finding
    nodes = [n for n in graph.nodes if n in by_node or n.outputs[0] in graph.activations]
    index = {name: i for i, node in enumerate(nodes) for name in node.outputs}
    parents = [[index[name] for name in node.reads if name in index] for node in nodes]
    drawn = []
    for node, (x, y) in zip(nodes, layout(parents), strict=True):
        place = DrawnNode(name=node.name, op=node.op, module=node.module, x=x, y=y)
        if found := by_node.get(node):
            judged = {
                "module": found.region.module,
                "value": found.own,
                "verdict": found.diff.verdict,
            }
            place = place.model_copy(update=judged)
        drawn.append(place)
    return Network(
        name="network",
        title="The graph, coloured by own error",
        section=_SECTION,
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
    erring = {f.region.reference_tensor: f for f in findings if f.own}
    errors = {name: f.error for name, f in erring.items() if f.error is not None}
    costs = ranked_costs(findings[0].region.alignment.reference, errors, seed) if errors else {}
    broken = [name for name, f in erring.items() if f.is_flagged and math.isinf(f.own)]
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
                str(f.diff.verdict or "not judged"),
                f.own,
                f.inherited,
                f.causes[0].text if f.is_flagged and f.causes else f.diff.note,
                f.region.reference_tensor,
            )
            for f in findings
        ),
    )


def _unmatched(findings: Sequence[Finding]) -> Table:
    rows = []
    for side, pieces in {
        "model": [f.region.theirs for f in findings],
        "reference": [f.region.ours for f in findings],
    }.items():
        working = [working_nodes(piece.graph, piece.nodes) for piece in pieces]
        matched = {principal(piece) for piece in pieces if piece.nodes}
        within = {n: f.node.name for f, nodes in zip(findings, working, strict=True) for n in nodes}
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
    return finding.node.name, finding.node.op, finding.region.module
