"""What an op's Result says of a user's file: the role of each tensor, and the verdict on it."""

from collections.abc import Iterator, Mapping

from lab.files.layout import listed
from lab.ops.dumps import Dump, Upload, spelt
from lab.ops.roles import BY_NAME
from lab.requests.comparison import FILE_ROLES, OP_ROLES, UNUSED
from lab.results import Outcome, Result, Table, Verdict
from lab.results.outcome import overall_answer

YOUR_FILE = "your file"
_SECTION = "Your file"


def gap_in(dump: Dump, upload: Upload | None = None) -> str:
    """A clause on the tensors that would be left out of a verdict, if there are any."""
    cure = f"Set the role of each, or mark it {UNUSED}"
    if unplaced := [name for name, (role, _) in dump.placed.items() if role is None]:
        return f"the lab does not know what to take {listed(unplaced)} for. {cure}"
    if dump.unread:
        name = dump.unread[0]
        return f"{name} could not be read. Save it as numbers, or set the role {name}={UNUSED}"
    if upload and upload.strays:
        return f"with these settings and inputs the op has no {listed(upload.strays)}. {cure}"
    return ""


def unjudged(dump: Dump, reason: str = "") -> Result:
    """The roles alone, with no verdict."""
    return Result(
        title=dump.request.title,
        verdict=Verdict.INCONCLUSIVE,
        answer=f"Inconclusive: your file has not been judged{f', as {reason}' if reason else ''}.",
        exhibits=tuple(role_tables(dump)),
        notes=tuple(dump.notes),
        request=dump.request.to_dict(),
        seed=dump.request.seed,
    )


def best_fitting(tried: Mapping[str, Outcome]) -> str:
    """A file does not say how its device wrote the op, so any right way may clear it."""

    def rank(way: str) -> tuple[int, bool, bool]:
        outcome = tried[way]
        is_explained = any(cause.name != "unknown" for cause in outcome.causes)
        is_wrong = outcome.verdict is Verdict.MISMATCH
        is_vague = any(tensor.verdict is Verdict.INCONCLUSIVE for tensor in outcome.tensors)
        return list(Verdict).index(outcome.verdict), is_wrong and not is_explained, is_vague

    return min(tried, key=rank)


def answer_on_results(dump: Dump, upload: Upload, tried: Mapping[str, Outcome]) -> str:
    """The lab's own candidates have no say in it."""
    variant = best_fitting(tried)
    outcome = tried[variant]
    answer = overall_answer(
        [outcome.model_copy(update={"reason": f"in {YOUR_FILE}, {outcome.reason}"})]
    )
    alike = [name for name, other in tried.items() if other.verdict is outcome.verdict]
    if upload.would_fit:
        answer += f" Its shapes would fit {spelt(upload.would_fit)}, so check your settings."
    answer += f" It was judged as {' and as '.join(alike)}{_revealed(upload)}."
    if unused := [name for name in _unused(dump) if dump.placed[name].why != BY_NAME]:
        answer += f" Left unused: {listed(unused, 3)}."
    return answer


def remark_on_inputs(upload: Upload) -> str:
    """What follows the answer on a file that holds no result."""
    drawn = f" The seed supplied {listed(upload.drawn)}." if upload.drawn else ""
    return (
        "Your file gives no result to judge, so this is about the lab's own candidates on your "
        f"inputs{_revealed(upload)}.{drawn}"
    )


def notes_on(dump: Dump, upload: Upload) -> Iterator[str]:
    """What the file had too much or too little of."""
    yield from dump.notes
    if unused := _unused(dump):
        yield f"The file's {listed(unused, 12)} went unused."
    if upload.drawn:
        yield f"The file has no {listed(upload.drawn, 12)}, so the seed supplied them."


def role_tables(dump: Dump) -> Iterator[Table]:
    """The file's tensors, and the op's. A page makes its choice of roles from the two."""
    yield Table(
        name=FILE_ROLES,
        title="The file's tensors",
        help="The setting roles changes them, as in out=y or step=unused.",
        section=_SECTION,
        columns=("Tensor", "Shape", "Role", "Why"),
        rows=tuple(
            (name, str(list(dump.arrays[name].shape)), *placement)
            for name, placement in dump.placed.items()
        ),
    )
    names = dump.names(*dump.roles.values())
    yield Table(
        name=OP_ROLES,
        title="The op's roles",
        help="dout is the gradient that arrives at the output. new(…) is a value after the call.",
        section=_SECTION,
        columns=("Role", "Kind", "In the file"),
        rows=tuple((role, kind, names.get(role)) for role, kind in dump.roles.items()),
    )


def variant_table(upload: Upload, tried: Mapping[str, Outcome]) -> Table:
    """The verdict on the file under each way of writing the op."""
    judged = [(name, str(outcome.verdict), outcome.reason) for name, outcome in tried.items()]
    return Table(
        name="file_variants",
        title="The file as each variant",
        help="Variants round in different places. The one that fits best gives the verdict.",
        section=_SECTION,
        columns=("Variant", "Verdict", "Why"),
        rows=(*judged, *((name, "not tried", why) for name, why in upload.obstacles.items())),
    )


def _revealed(upload: Upload) -> str:
    return f", with what its tensors reveal: {spelt(upload.revealed)}" if upload.revealed else ""


def _unused(dump: Dump) -> list[str]:
    return [name for name, (role, _) in dump.placed.items() if role == UNUSED]
