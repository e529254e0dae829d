"""The files of a folder: what to call their tensors, and which of the rest could hold any."""

import heapq
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path, PurePosixPath

from lab.errors import LabError
from lab.files import limits
from lab.files.layout import damaged
from lab.files.numerals import share_of_numbers
from lab.files.text import decode_text

_SHARD = re.compile(r"-(\d+)-of-(\d+)$")
_WEIGHTS = re.compile(r"(diffusion_)?(pytorch_)?model(\.\w+)?(-\d+-of-\d+)?")  # on the hub
_NO_TENSORS = re.compile(
    r".*\.(md|py|pyc|ipynb|html|pdf|svg|png|jpe?g|gif|webp|mp[34]|wav|flac|spm)"
    r"|events\.out\.tfevents.*|(tokenizer|spiece|.*bpe|spm)\.model"
    r"|.*(config|tokenizer|vocab|merges|_tokens(_map)?)\.(json|txt)"
    r"|.*(conf(ig)?|cfg|params|args|opts?|options|settings|env(ironment)?|recipe|pyproject)"
    r"\.(toml|ya?ml)"
    r"|training_args\.bin|(readme|licen[cs]e|notice|requirements)(\.txt)?|.*\.jinja",
    re.IGNORECASE,
)
_WELL_KNOWN = re.compile(
    r"((generation|tokenizer|(video_)?(pre)?processor|adapter|scheduler|quantiz(e|ation))_)?config"
    r"|tokenizer|vocab|added_tokens|special_tokens_map|h?params|args|environment|recipe|pyproject"
)
_LIST_OF_NUMBERS = re.compile(r"\[\s*-?(\d|NaN|Infinity)|^ *- +-?\d[\d.e+-]*$", re.MULTILINE)
_LOG = re.compile(
    r"(.*[/_.-])?((logs?|stdout|stderr|console)(\.txt|\.csv|\.out)?(\.[\d_-]+)?"
    r"|(nohup|slurm)[^/]*\.out)|.*\.(err|[oe]\d{3,})",
    re.IGNORECASE,
)
_LIST_OF_FLOATS = re.compile(r"\[\s*-?\d+\.\d\S*?[,\s]+-?\d")
_MAP_FOLDERS_FROM = 1 << 27  # bytes
_MOST_MAPPINGS = 65_530  # of a process, on Linux


def files_in(folder: Path, suffixes: tuple[str, ...]) -> tuple[list[Path], list[Path]]:
    """Its files, through links too, and what is hidden and has none of the suffixes."""
    files: list[Path] = []
    hidden: list[Path] = []
    visited = set()

    def refuse(error: OSError) -> None:
        raise LabError(f"{error.filename}: It cannot be read: {error.strerror}.")

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(Path(parent).resolve())
        shown = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        hidden += [Path(parent, name) for name in folders if name.startswith(".")]
        folders[:] = [name for name in shown if Path(parent, name).resolve() not in visited]
        for name in names:
            has_tensors = name.lower().endswith(suffixes) and not name.startswith("._")  # macOS's
            (hidden if name.startswith(".") and not has_tensors else files).append(
                Path(parent, name)
            )
        limits.TENSORS.check(len(files), f"The folder {folder}")
    return sorted(files), sorted(hidden)


def stems(files: dict[str, str]) -> dict[str, str]:
    """What names each file's tensors, given its path and its suffix, the preferred file first.

    That is its path without the suffix, or for shards their folder. A copy in another format, as
    `model.bin` beside `model.safetensors`, keeps its suffix.
    """
    found: dict[str, str] = {}
    owners: dict[str, str] = {}
    for name, suffix in files.items():
        stem = name[: -len(suffix)]
        whole = _SHARD.sub("", stem) + suffix
        wanted = stem[: stem.rfind("/") + 1] if _SHARD.search(stem) else stem
        found[name] = wanted if owners.setdefault(wanted, whole) == whole else whole
    return found


def main_files(files: list[str]) -> set[str]:
    """In each folder, the only file of named tensors, or else the first with a model's weights."""
    by_folder = defaultdict(list)
    for name in files:
        by_folder[PurePosixPath(name).parent].append(name)
    chosen = set()
    for names in by_folder.values():
        weights = [name for name in names if _WEIGHTS.fullmatch(PurePosixPath(name).stem)]
        chosen.update(names if len(names) == 1 else weights[:1])
    return chosen


def holds_weights(name: str) -> bool:
    """Going by its name, as in `model.safetensors` or that of any shard."""
    stem = PurePosixPath(name).stem
    return bool(_WEIGHTS.fullmatch(stem) or _SHARD.search(stem))


def is_shard(path: Path) -> bool:
    """Going by its name, as in `model-00001-of-00002.safetensors`."""
    return bool(_SHARD.search(path.stem))


def missing_shards(files: Iterable[Path]) -> Iterator[Path]:
    """The first gap in each series of names such as `model-00001-of-00002.safetensors`."""
    series = defaultdict(set)
    for path in files:
        if shard := _SHARD.search(path.stem):
            start = path.parent / path.stem[: shard.start(1)]
            series[start, len(shard[1]), shard[2], path.suffix].add(int(shard[1]))
    for (start, digits, total, suffix), numbers in series.items():
        if len(numbers) < int(total):
            gap = next(n for n in count(0 if 0 in numbers else 1) if n not in numbers)
            yield Path(f"{start}{gap:0{digits}}-of-{total}{suffix}")


def is_setting(path: Path) -> bool:
    """Going by its name, as in `config.json`."""
    return is_index(path) or bool(_NO_TENSORS.fullmatch(path.name))


def may_be_results(path: Path) -> bool:
    """Whether a file named like a setting lists numbers, as `generated_tokens.json` does."""
    is_data = path.suffix.lower() in (".json", ".yaml", ".yml", ".toml") and path.is_file()
    if not is_data or _WELL_KNOWN.fullmatch(path.stem):
        return False
    try:
        limits.TEXT_BYTES.check(path.stat().st_size, "It")
        return bool(_LIST_OF_NUMBERS.search(decode_text(path.read_bytes())))
    except (LabError, OSError):
        return True


def is_record(path: Path) -> bool:
    """Whether it may hold a run's figures but no weights, as `metrics.yaml` does."""
    return path.name == "trainer_state.json" or path.suffix.lower() in (".yaml", ".yml", ".toml")


def is_index(path: Path) -> bool:
    """Going by its name, as in `model.safetensors.index.json`."""
    return bool(re.fullmatch(r"(.*\.)?index(\.\w+)?\.json", path.name))


def shards_listed(path: Path) -> dict[str, str]:
    """The file of each tensor that an index lists."""
    limits.TEXT_BYTES.check(path.stat().st_size, "It")
    with damaged("an index of shards"):
        index = json.loads(decode_text(path.read_bytes()))
        shards = index.get("weight_map", {}) if isinstance(index, dict) else {}
        return {name: str(shard) for name, shard in shards.items()}


def to_be_mapped(files: list[Path]) -> set[Path] | None:
    """In a folder too large to copy, the largest files, as many as may stay open. Else None."""
    sizes = {path: path.stat().st_size for path in files if path.is_file()}
    if sum(sizes.values()) < _MAP_FOLDERS_FROM:
        return None
    # Each mapping holds a file descriptor, and a diff reads up to three folders.
    may_open = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else _MOST_MAPPINGS
    return set(heapq.nlargest(min(may_open, _MOST_MAPPINGS) // 4, sizes, sizes.__getitem__))


def is_log(name: str) -> bool:
    """Going by its name, as in `train_log.txt`, `run.log.1` or `slurm-7.out`."""
    return bool(_LOG.fullmatch(name))


def could_hold_tensors(path: Path, *, has_reader: bool) -> bool:
    """Of a file that was not read: anything but prose."""
    if has_reader and path.suffix.lower() != ".txt":
        return True
    try:
        if not path.is_file():
            return True
        with path.open("rb") as file:
            text = decode_text(file.read(1 << 16))
    except (LabError, OSError):
        return True
    words = re.findall(r'[^\s,;:|"()\[\]{}]+', text)
    shares = [share_of_numbers(words[len(words) * fifth // 5 :]) for fifth in range(5)]
    is_binary = text.count("\ufffd") > len(text) / 10
    return is_binary or sum(shares) / len(shares) > 0.7 or bool(_LIST_OF_FLOATS.search(text))
