"""PyTorch: tensors with their sharing, the global generator, and its settings."""

import sys
from collections.abc import Iterable
from pickle import PickleBuffer
from typing import Any

from xxhash import xxh3_128_digest

from flownb.adapters.base import Adapter, CallSite, Forecast, SettingGroup
from flownb.engine.access import Kind, Resource
from flownb.engine.reasons import Code

GENERATOR = Resource(Kind.GENERATOR, "torch")
_GLOBAL = {
    "get_default_dtype": "set_default_dtype",
    "are_deterministic_algorithms_enabled": "use_deterministic_algorithms",
    "get_float32_matmul_precision": "set_float32_matmul_precision",
}
_PER_THREAD = {"is_grad_enabled": "set_grad_enabled", "get_num_threads": "set_num_threads"}
_SETTERS = {*_GLOBAL.values(), *_PER_THREAD.values(), "set_printoptions"}


def _group(pairs: dict[str, str], *, per_thread: bool = False) -> SettingGroup:
    return SettingGroup(
        "torch",
        lambda torch: {getter: getattr(torch, getter)() for getter in pairs},
        lambda torch, getter, value: getattr(torch, pairs[getter])(value),
        per_thread,
    )


class Torch(Adapter):
    is_self_contained = ignores_set_order = True
    generator = GENERATOR
    settings = {  # noqa: RUF012
        "torch": _group(_GLOBAL),
        "torch thread": _group(_PER_THREAD, per_thread=True),
        "torch printing": SettingGroup(
            "torch._tensor_str",
            lambda module: {
                n: getattr(module.PRINT_OPTS, n) for n in module.PRINT_OPTS.__annotations__
            },
            lambda module, name, value: setattr(module.PRINT_OPTS, name, value),
        ),
    }

    def predict(self, call: CallSite, forecast: Forecast) -> None:
        is_ours = call.dotted.startswith("torch.")
        forecast.access.may_write.add(GENERATOR)  # as a layer does when it is made, or drops out
        if is_ours and call.name == "manual_seed" and ".cuda." not in call.dotted:
            forecast.access.binds.add(GENERATOR)
            forecast.access.writes.add(GENERATOR)
        elif call.name in ("backward", "grad"):
            forecast.changes_values_of.add("torch")
        elif is_ours and call.name == "seed":
            forecast.is_snapshot(Code.UNSEEDED())
        elif is_ours and call.name in _SETTERS and call.is_discarded:
            forecast.settings.add(call.dotted)

    def identity(self, obj: Any, traits: dict[str, str]) -> tuple[Any, ...] | None:
        torch = sys.modules["torch"]
        if isinstance(obj, torch.Generator):
            traits["iterator"] = "Generator"
            return (obj is torch.default_generator or obj.get_state(),)
        if isinstance(obj, torch.utils.data.DataLoader) and obj.num_workers:
            traits["unsteady"] = "a DataLoader's workers, whose files cannot be seen"
        if not isinstance(obj, torch.Tensor):
            return None
        if _is_dense(obj):
            flat = obj.detach().resolve_conj().resolve_neg().cpu().contiguous().reshape(-1)
            raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
            content: Any = obj.stride(), xxh3_128_digest(raw)
        elif obj.is_meta or obj.is_sparse:
            content = () if obj.is_meta else (obj._indices(), obj._values())
        else:
            traits["opaque"], content = "Tensor", ()
        about = f"{obj.dtype} {obj.device} {[*obj.shape]} {obj.requires_grad} {_made_by(obj)}"
        return type(obj), about, content, _gradient(obj), vars(obj), obj._backward_hooks or None

    def parts(self, obj: Any) -> Iterable[Any] | None:
        is_tensor = isinstance(obj, sys.modules["torch"].Tensor)
        return vars(obj).values() if is_tensor else None

    def ties(self, obj: Any) -> tuple[Iterable[int], Iterable[Any]]:
        if not (isinstance(obj, sys.modules["torch"].Tensor) and _is_dense(obj)):
            return (), ()
        holders = (t for t in (obj, _gradient(obj)) if t is not None and _is_dense(t) and t.numel())
        return [tensor.untyped_storage().data_ptr() for tensor in holders], _leaves(obj)

    def pickled(self, obj: Any, memo: dict[Any, Any]) -> Any:
        torch = sys.modules["torch"]
        if obj is torch.default_generator:
            return _default_generator, ()
        if type(obj) not in (torch.Tensor, torch.nn.Parameter) or not _is_dense(obj):
            return NotImplemented
        if obj._backward_hooks:
            raise TypeError("a copy of a tensor would lack its hooks")
        plain = obj.detach().resolve_conj().resolve_neg()
        memory = plain.untyped_storage()
        storage = memo.setdefault(memory._cdata, _Storage(memory))
        layout = (obj.dtype, plain.storage_offset(), tuple(obj.shape), plain.stride())
        how = (type(obj), obj.requires_grad, _made_by(obj), _gradient(obj))
        return _load_tensor, (storage, layout, *how), vars(obj) or None, None, None, _fill

    def get(self) -> Any:
        if (torch := sys.modules.get("torch")) is None or not hasattr(torch, "get_rng_state"):
            return None
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return tuple(state.numpy().tobytes() for state in (torch.get_rng_state(), *on_gpus))

    def put(self, value: Any) -> None:
        import torch

        first, *on_gpus = (torch.frombuffer(bytearray(state), dtype=torch.uint8) for state in value)
        torch.set_rng_state(first)
        if on_gpus:
            torch.cuda.set_rng_state_all(on_gpus)

    def is_untouched(self) -> bool:
        torch = sys.modules["torch"]
        new = torch.Generator().manual_seed(torch.initial_seed())
        return bool(new.get_state().equal(torch.get_rng_state()))


def _is_dense(tensor: Any) -> bool:
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return tensor.layout is sys.modules["torch"].strided and not is_special


def _leaves(tensor: Any) -> list[Any]:
    """Return the tensors whose gradients its `backward` would change."""
    steps, seen = [tensor.grad_fn] * (tensor.grad_fn is not None), set[Any]()
    for step in steps:  # grows
        try:
            for name in dir(step):
                if name.startswith("_saved_"):
                    getattr(step, name)
        except RuntimeError:  # the graph has been freed, so it cannot go back again
            return []
        steps += [new for new, _ in step.next_functions if new and new not in seen]
        seen.update(new for new, _ in step.next_functions)
    return [step.variable for step in steps if hasattr(step, "variable")]


def _gradient(tensor: Any) -> Any:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


def _made_by(tensor: Any) -> str:
    return type(tensor.grad_fn).__name__ if tensor.grad_fn else ""


class _Storage:
    """The memory behind some tensors, which a pickle holds once."""

    def __init__(self, memory: Any) -> None:
        torch = sys.modules["torch"]
        self._bytes = torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_storage, (str(self._bytes.device), PickleBuffer(self._bytes.cpu().numpy()))


def _default_generator() -> Any:
    import torch

    return torch.default_generator


def _load_storage(device: str, buffer: Any) -> Any:
    import numpy
    import torch

    # A copy, since torch's own memory is aligned and can grow.
    return torch.tensor(numpy.frombuffer(buffer, "u1"), device=device).untyped_storage()


def _load_tensor(
    storage: Any, layout: Any, kind: type, requires_grad: bool, made_by: str, gradient: Any
) -> Any:
    import torch

    dtype, *place = layout
    with torch.inference_mode(False), torch.enable_grad():
        tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *place)
        if kind is not torch.Tensor:
            tensor = kind(tensor, requires_grad)
        tensor.requires_grad_(requires_grad)
        if made_by:
            tensor = _without_history(made_by).apply(tensor)
    if gradient is not None:
        tensor.grad = gradient
    return tensor


def _without_history(name: str) -> Any:
    """Return a step that prints as the one which made a tensor, and refuses to go back."""

    def backward(*given: Any) -> None:
        raise RuntimeError(
            "this tensor is a stored copy, so it has no graph. Run its task with --force."
        )

    methods = {"forward": staticmethod(lambda _, x: x.detach()), "backward": staticmethod(backward)}
    step: Any = type(name, (sys.modules["torch"].autograd.Function,), methods)
    step._backward_cls.__name__ = name
    return step


def _fill(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


ADAPTER = Torch()
