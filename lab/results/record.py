"""The base of everything that a Result holds."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PlainValidator


def _read_only(values: Any) -> NDArray[Any]:
    array = np.asarray(values).view()
    if array.dtype.kind not in "biuf":
        raise ValueError(f"a result holds numbers, not {array.dtype}")
    array.flags.writeable = False
    return array


Array = Annotated[NDArray[Any], PlainValidator(_read_only)]


class Record(BaseModel):
    """Immutable plain data, so that it can cross processes and be saved without pickles."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
