"""The errors that the lab raises on purpose."""


class LabError(ValueError):
    """Bad input. The message names the cause and the cure."""


class LimitError(LabError):
    """An input is larger than a limit that the user can raise."""


class UnavailableError(LabError):
    """This machine cannot do what was asked: it has no GPU, compiler or network."""


def first_line(error: BaseException) -> str:
    """What another library's exception says, short enough to quote in a sentence."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__
