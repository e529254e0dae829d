"""Connecting to a running Ray cluster, from one of its nodes or from outside."""

import logging
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

import psutil

from lab import __version__
from lab.errors import UnavailableError, first_line

_CLIENT = "ray://"
_WHICH_ADDRESS = (
    "From outside the cluster, give ray://HEAD:10001, which is the port of Ray Client on the head. "
    "On one of its nodes, give the HOST:PORT that `ray start --head` printed, such as HEAD:6379."
)


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """The module `ray`, connected to a cluster that has this version of the lab."""
    for package in ("ray", "grpc") if address.startswith(_CLIENT) else ("ray",):
        if not find_spec(package):
            raise UnavailableError(
                f"{address!r} needs {package}, which is not installed. "
                "Run `pip install 'ray[client]'`."
            )
    ray = import_module("ray")
    is_callers = ray.is_initialized()  # and then the caller closes it
    try:
        if not is_callers:
            _connect(ray, address)
        _check_version(ray)
        yield ray
    finally:
        if not is_callers:
            ray.shutdown()


def _connect(ray: Any, address: str) -> None:
    try:
        if address != "auto":
            _check_address(address)
        connect = partial(ray.init, address, logging_level=logging.ERROR, log_to_driver=False)
        with warnings.catch_warnings(action="ignore"):
            try:
                connect()
            except ConnectionAbortedError:  # the server that a head forks for a client may die
                ray.shutdown()
                connect()
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise UnavailableError(
            f"No Ray cluster answers at {address!r}: {first_line(error).rstrip('.')}. "
            + _WHICH_ADDRESS
        ) from None


def _check_address(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.scheme in ("http", "https"):
        raise ValueError("that is an address for the dashboard")
    if not parts.hostname or not parts.port:
        raise ValueError("the address has no host and port")
    socket.create_connection((parts.hostname, parts.port), timeout=5).close()
    names = (process.info["name"] or "" for process in psutil.process_iter(["name"]))
    if not parts.scheme and not any(name.startswith("raylet") for name in names):
        raise ValueError("this machine is no node of a cluster")


def _check_version(ray: Any) -> None:
    def version() -> str | None:  # local, so that Ray sends it whole and a node needs no lab for it
        return import_module("lab").__version__ if find_spec("lab") else None

    if (found := ray.get(ray.remote(num_cpus=0)(version).remote())) != __version__:
        has = f"version {found} of the lab" if found else "no lab installed"
        raise UnavailableError(
            f"The Ray cluster has {has}. Install numerics-lab {__version__} on every node."
        )
