"""One recording from a real framework. Each kind has a module here, with a `check(recording)`."""

import json

import numpy as np
import torch


class Recording:
    def __init__(self, path):
        self.path = path
        header = json.loads(path.read_text())
        self.kind, self.config = header["kind"], header["config"]
        self.framework, self.version = header["framework"], header["version"]
        with np.load(path.with_suffix(".npz"), allow_pickle=False) as arrays:
            self.arrays = dict(arrays)

    def __getitem__(self, name):
        return self.arrays[name]

    def __contains__(self, name):
        return name in self.arrays

    def tensor(self, name):
        return torch.tensor(self[name])

    def expect(self, name, actual, limit=2e-5):
        """The worst error, against the larger of 1 and the largest recorded value, is in limit."""
        recorded = self[name].astype(np.float64)
        actual = torch.as_tensor(actual).detach().double().numpy()
        assert actual.shape == recorded.shape or actual.size == recorded.size == 1, name
        error = np.abs(actual - recorded).max() / max(1, np.abs(recorded).max())
        assert error <= limit, f"{name} is off by {error:.3g}"
