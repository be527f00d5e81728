"""scikit-learn: solvers that take a seed from NumPy's generator, and then do not use it."""

import ctypes
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial, wraps
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from flownb.adapters.base import Adapter
from flownb.engine.collector import sparing_imports
from flownb.engine.context import observer


def _is_plain_svm(names: Mapping[str, Any]) -> bool:
    """libsvm shuffles only to estimate probabilities. liblinear, which is no method, always may."""
    return getattr(names.get("self"), "probability", True) in (False, "deprecated")


def _is_cyclic(names: Mapping[str, Any]) -> bool:
    return "cyclic" in (names.get("selection"), getattr(names.get("self"), "selection", ""))


_MT19937_BYTES = 625 * 4  # its words, and its place among them
_HOMES = ("sklearn.utils.validation", "sklearn.utils")  # from which later imports take it
# By module: whether the function that asks for a generator, going by its variables, wastes a draw.
_WASTES: dict[str, Callable[[Mapping[str, Any]], bool]] = {
    "sklearn.svm._base": _is_plain_svm,
    "sklearn.linear_model._coordinate_descent": _is_cyclic,
    "sklearn.covariance._graph_lasso": lambda names: True,
}


class Sklearn(Adapter):
    is_self_contained = True

    def __init__(self) -> None:
        self._is_watching, self._lock = False, threading.Lock()
        self._wasted: tuple[object, object] = None, None  # the states around the last such draws

    def watch(self) -> None:
        # A cell may set the number of threads before it imports NumPy.
        if self._is_watching or "numpy" not in sys.modules:
            return
        with sparing_imports():
            watching = self._watching(import_module(_HOMES[0]).check_random_state)
        for module in filter(None, map(sys.modules.get, [*_HOMES, *_WASTES])):
            module.check_random_state = watching  # type: ignore[attr-defined]
        self._is_watching = True

    def _watching(self, real: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @wraps(real)
        def check_random_state(seed: Any) -> Any:
            generator, caller = real(seed), sys._getframe(1)
            wastes = _WASTES.get(caller.f_globals.get("__name__", ""))
            if seed is None and observer.get() and wastes and wastes(caller.f_locals):
                return SimpleNamespace(randint=partial(self._waste, generator.randint))
            return generator

        return check_random_state

    def _waste(self, draw: Callable[..., Any], *args: Any) -> Any:
        with self._lock:
            first, number = self._before_waste(), draw(*args)
            self._wasted = first, _state()
        return number

    def _before_waste(self) -> object:
        return self._wasted[0] if (now := _state()) == self._wasted[1] else now

    def used_draws(self) -> object:
        with self._lock:
            return self._before_waste() if self._is_watching else None


def _state() -> object:
    """NumPy takes 40 µs to copy its state out, and a solver may draw 10,000 times."""
    bits = import_module("numpy.random").get_bit_generator()
    if type(bits).__name__ != "MT19937":
        return object()
    return ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)


ADAPTER = Sklearn()
