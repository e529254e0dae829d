"""What the requests of all ops share: which candidates run, on what, and with which mistake."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, field_validator, model_validator

from lab.errors import LabError
from lab.requests.arithmetic import Arithmetic
from lab.requests.backends import BACKENDS
from lab.requests.base import Request, setting, suggestion
from lab.requests.catalogue import ARITHMETICS, get_arithmetic

NATIVE_RUNNERS = tuple(BACKENDS)
TENSOR_SUFFIXES = (".npz", ".safetensors", ".pt", ".pth", ".ckpt")
MAX_SIZE = 2**31  # of one axis; the limit on elements is checked when the request runs
UNUSED = "unused"  # the role of a tensor that is to be left out
FILE_ROLES, OP_ROLES = "file_roles", "op_roles"  # the exhibits that say which tensor is which

Distribution = Literal["normal", "uniform", "large_offset", "tiny_variance", "outliers", "ties"]
OneOrMore = BeforeValidator(lambda v: (v,) if isinstance(v, str | dict | Arithmetic) else v)
Candidates = Annotated[tuple[str | Arithmetic, ...], OneOrMore]


def candidates_setting(*default: str) -> Any:
    """The `candidates` field of an op's request."""
    return setting(
        default,
        "Candidates",
        "What runs the op: torch, its compiler, ONNX Runtime or CUDA (native), or an arithmetic "
        "(emulated).",
        options=(*NATIVE_RUNNERS, *ARITHMETICS),
    )


def variants_setting(*default: str, help: str) -> Any:
    """The `variants` field of an op's request."""
    return setting(default, "Variants", f"Each runs on every candidate. {help}", min_length=1)


def inputs_setting(help: str = "") -> Any:
    """The `inputs` field of an op's request."""
    return setting(
        "normal",
        "Inputs",
        "A seeded distribution or a stress preset. designed: small inputs made to expose mistakes "
        f"that hide on random data. {help}".strip(),
    )


def mistake_setting() -> Any:
    """The `mistake` field of an op's request."""
    return setting("none", "Plant a mistake", "Puts a known bug into the candidates.")


def size_setting(default: int | None, title: str, help: str, group: str = "Shape") -> Any:
    """A positive whole number."""
    return setting(default, title, help, group=group, ge=1, le=MAX_SIZE)


def _as_pairs(roles: Any) -> Any:
    if isinstance(roles, dict):
        return tuple(f"{name}={role}" for name, role in roles.items())
    return (roles,) if isinstance(roles, str) else roles


class Comparison(Request):
    """Variants of one op, each run by every candidate and judged against float64."""

    shape_fields: ClassVar[frozenset[str]] = frozenset()  # what fixed inputs decide

    variants: Annotated[tuple[str, ...], OneOrMore] = setting(
        (), "Variants", "The ways of writing the op that each candidate runs; by default, all."
    )
    candidates: Candidates = candidates_setting("torch-fp32", "torch-bf16")
    inputs: str = inputs_setting()
    mistake: str = mistake_setting()

    file: str | None = setting(
        None,
        "Your tensors",
        "Named inputs, whose shapes override the settings. If the file also holds a device's "
        "results, the verdict is on them.",
        group="Data",
        suffixes=TENSOR_SUFFIXES,
    )
    roles: Annotated[tuple[str, ...], BeforeValidator(_as_pairs)] = setting(
        (),
        "Roles",
        "What the file's tensors are, where their names do not say: npu_out=y, step=unused.",
        group="Data",
    )
    ignore: Annotated[tuple[str, ...], OneOrMore] = setting(
        (),
        "Do without",
        "Results that your file need not hold, by name or pattern: grad(w), new(*).",
        group="Data",
    )
    file_arithmetic: str | None = setting(
        None,
        "Arithmetic of your results",
        "What the device computed in. By default, the type of the results in the file.",
        group="Data",
        options=ARITHMETICS,
    )
    scale: float = setting(
        1.0, "Scale", "Multiplies the generated data.", group="Data", gt=0, le=1e30
    )
    upstream_gradient: float | None = setting(
        None,
        "Upstream gradient",
        "One value for the whole gradient that arrives at the output. By default it is random.",
        group="Data",
        ge=-1e30,
        le=1e30,
    )
    seed: int = setting(0, "Seed", "Fixes every random draw.", group="Data", ge=0, lt=2**32)

    rtol: float | None = setting(
        None,
        "Relative tolerance",
        "Adds a pass or fail under |a - b| <= atol + rtol |b|. The verdict does not use it.",
        group="Tolerance",
        ge=0,
    )
    atol: float | None = setting(
        None, "Absolute tolerance", "The atol of the same test.", group="Tolerance", ge=0
    )
    tolerance_against: Literal["reference", "first"] = setting(
        "reference",
        "Tolerance against",
        "The float64 reference, or the first candidate, as in a test of fused against unfused.",
        group="Tolerance",
    )

    steps: int = setting(
        10, "Steps", "Training steps for the loss curves; 0 for none.", group="Loss curves", ge=0
    )
    learning_rate: float = setting(
        0.02,
        "Learning rate",
        "The share of its size that each tensor moves in a step (Lamb).",
        group="Loss curves",
        gt=0,
        le=10,
    )

    @field_validator("variants", "candidates")
    @classmethod
    def _without_repeats(cls, chosen: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(chosen))

    @field_validator("candidates")
    @classmethod
    def _are_known(cls, chosen: tuple[str | Arithmetic, ...]) -> tuple[str | Arithmetic, ...]:
        names = [c if isinstance(c, str) else c.name for c in chosen]
        if len(set(names)) < len(names):
            raise ValueError("two have the same name. Give each arithmetic a name of its own.")
        for name in chosen:
            if isinstance(name, str) and name not in BACKENDS:
                try:
                    get_arithmetic(name)
                except LabError:
                    offer = suggestion(name, (*NATIVE_RUNNERS, *ARITHMETICS))
                    raise ValueError(f"{name!r} is no runner or arithmetic. {offer}") from None
        return chosen

    @field_validator("roles")
    @classmethod
    def _are_pairs(cls, roles: tuple[str, ...]) -> tuple[str, ...]:
        for pair in (pair for pair in roles if "=" not in pair):
            raise ValueError(
                f"{pair!r} is no pair. Give a tensor's name and its role, as in out=y."
            )
        return roles

    @field_validator("file_arithmetic")
    @classmethod
    def _is_arithmetic(cls, name: str | None) -> str | None:
        return name and get_arithmetic(name).name

    @model_validator(mode="after")
    def _has_something_to_judge(self) -> Self:
        if not self.candidates and self.file is None:
            raise ValueError("candidates: choose at least one.")
        return self

    @property
    def chosen_roles(self) -> dict[str, str]:
        """`roles`, by the name that each tensor has in the file."""
        return dict(pair.rpartition("=")[::2] for pair in self.roles)

    @property
    def generated(self) -> bool:
        """Whether the inputs are drawn at the sizes that this request gives."""
        return self.file is None and self.inputs not in ("designed", "upstream", "resnet18")

    def after(self, calls: int) -> Self:
        """The settings after some training calls, for an op that counts them."""
        return self

    def tensor_sizes(self) -> dict[str, int]:
        """Elements of the largest tensors, each under the names of the fields that size it."""
        return {}

    def applies(self, field: str) -> bool:
        conditions = {
            "inputs": self.file is None,
            **dict.fromkeys(("roles", "ignore", "file_arithmetic"), self.file is not None),
            "scale": self.generated,
            "tolerance_against": self.rtol is not None or self.atol is not None,
            "learning_rate": self.steps > 0,
        }
        if field in self.shape_fields:
            return self.generated or self.file is not None
        return conditions.get(field, True)
