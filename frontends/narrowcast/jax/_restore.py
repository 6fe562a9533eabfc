"""Loading a checkpoint into a tree that may be quantized in another way."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from narrowcast.jax import _header, _state
from narrowcast.jax._quantized import Quantized, arrays_of, assemble, converted, is_quantized
from narrowcast_core.stored_format import ARRAYS, CheckpointError, Header

Path = tuple[str, ...]

_ITEM = "default"
"""What a CheckpointManager calls a step's only item."""


def path_of(keys: Iterable[Any]) -> Path:
    """Leaves out the level of a box or an NNX variable, which may be on one side only."""
    names = tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
    end = next((i for i, name in enumerate(names) if _header.is_key(name)), len(names))
    boxed = end > 0 and names[end - 1] == "value"
    return names[: end - boxed] + names[end:]


def _read(directory: Any, like: Any) -> Any:
    """Arrays that need no change go straight to their devices; the rest, to the host's memory."""
    import orbax.checkpoint as ocp  # Slow to import.
    from etils import epath  # Orbax's paths, which may be in a bucket.

    targets = {path_of(keys): x for keys, x in jax.tree.leaves_with_path(like)}

    def arguments(keys: Any, stored: Any) -> Any:
        target = targets.get(path_of(keys))
        sharding = _sharding(target)
        if sharding is not None and stored.shape == target.shape:  # type: ignore[union-attr]
            return ocp.ArrayRestoreArgs(sharding=sharding)
        return ocp.RestoreArgs(restore_type=np.ndarray if stored.dtype is not None else None)

    folder = epath.Path(directory)
    folder = folder if "://" in str(folder) else folder.resolve()
    if not folder.exists():
        raise FileNotFoundError(f"there is no checkpoint at {folder}")
    if (folder / _ITEM).exists():
        folder /= _ITEM
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            if (metadata := checkpointer.metadata(folder).item_metadata) is not None:
                wanted = jax.tree.map_with_path(arguments, metadata.tree)
                return checkpointer.restore(folder, restore_args=wanted)
    except Exception as error:  # Orbax passes on whatever its storage raises.
        raise CheckpointError(f"{folder} is damaged: {error!r:.300}") from error
    raise CheckpointError(
        f"{folder} is damaged, or is not one Orbax pytree; for a CheckpointManager, give the "
        "folder of a step or, if it has several items, of one of those"
    )


def _sharding(target: Any) -> Any:
    """None unless the target has a place of its own."""
    return getattr(target, "sharding", None) if getattr(target, "committed", True) else None


def _placed(x: Any, target: Any) -> Any:
    """NumPy's arrays stay so: on a device, a 64-bit count would be cut to 32 bits."""
    if isinstance(target, np.ndarray | np.generic):
        return np.array(x)
    return jax.device_put(x, _sharding(target))


def _tensor(name: str, key: str, arrays: Mapping[str, Any]) -> Quantized:
    header = _header.from_key(key, name)
    due = [part for part, spec in zip(ARRAYS, header.stored(), strict=True) if spec]
    if not isinstance(arrays, Mapping) or set(arrays) != set(due):
        raise CheckpointError(f"{name} is damaged: it must have exactly {', '.join(due)}")
    try:
        return assemble(header, arrays)._checked()
    except ValueError as error:
        raise CheckpointError(f"{name} is damaged: {error}") from None


def _is_tensor(node: Any) -> bool:
    return isinstance(node, Mapping) and any(map(_header.is_key, node))


def _parsed(name: str, node: Any) -> Any:
    if not _is_tensor(node):
        return node
    if len(node) != 1:
        raise CheckpointError(f"{name} is damaged: it has {len(node)} headers")
    return _tensor(name, *next(iter(node.items())))


def _history(stored: Any, length: int) -> Any:
    """The last step's amax stays first, and the newest of the others stay last."""
    xp = np if isinstance(stored, np.ndarray) else jnp
    past = stored[..., max(1, stored.shape[-1] - length + 1) :]
    room = xp.zeros((*stored.shape[:-1], length - 1 - past.shape[-1]), stored.dtype)
    return xp.concatenate([stored[..., :1], room, past], -1)


def _fresh(name: str, like: Any) -> Any:
    return jnp.full(like.shape, float("scale" in name or "uses" in name), jnp.float32)


def fitted(name: str, stored: Any, like: Any) -> Any:
    """The stored value, in the form of `like`."""
    if not hasattr(like, "shape"):
        return stored
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        if not jnp.issubdtype(stored.dtype, jax.dtypes.prng_key):
            stored = jax.random.wrap_key_data(stored, impl=like.dtype._impl)
    elif not is_quantized(stored):
        stored = stored if isinstance(stored, jax.Array) else np.asarray(stored)
        if jnp.issubdtype(stored.dtype, jnp.floating) != jnp.issubdtype(like.dtype, jnp.floating):
            raise CheckpointError(f"{name} is stored as {stored.dtype}, but must be {like.dtype}")
    if stored.shape != like.shape:
        raise CheckpointError(f"{name} is stored with shape {stored.shape}, not {like.shape}")
    if is_quantized(like):
        if not is_quantized(stored) or Header.of(stored)[1:] != Header.of(like)[1:]:
            stored = converted(stored, like._layout, like._split, len(like._stack))
        elif stored._stack != like._stack:
            raise CheckpointError(f"{name} stacks {stored._stack} tensors, not {like._stack}")
    elif is_quantized(stored):
        stored = jax.jit(Quantized.dequantize, static_argnums=1)(stored, like.dtype)
    stored = stored if stored.dtype == like.dtype else stored.astype(like.dtype)
    return jax.tree.map(_placed, stored, like)


def fitted_state(name: str, stored: Any, like: Any) -> Any:
    """The same for a part of delayed state, whose history may have another length."""
    if name.endswith("amax_history") and np.ndim(stored):
        stored = _history(stored, like.shape[-1])
    return fitted(name, stored, like)


def _is_state(path: Path, paths: Mapping[Path, Any]) -> bool:
    return _state.is_named(path[-1], lambda name: (*path[:-1], name) in paths)


def _listed(paths: Iterable[Path]) -> str:
    names = sorted("/".join(path) for path in paths)
    return ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)


def restore(source: Any, like: Any, *, partial: bool = False) -> Any:
    """A tree like `like`, with a checkpoint's values, whichever recipe or vendor wrote it.

    Codes are kept where `like` has the same Casts, and are otherwise converted, quantized or
    dequantized. Delayed state that the checkpoint lacks starts afresh.

    Args:
        source: the folder of an Orbax checkpoint; or a tree that was read without a target.
        like: arrays, or the result of `jax.eval_shape`. It gives the shardings, and is not changed.
        partial: lets the checkpoint hold more than `like`.
    """
    tree = _read(source, like) if isinstance(source, str | os.PathLike) else source
    nodes = jax.tree.leaves_with_path(tree, lambda node: _is_tensor(node) or is_quantized(node))
    stored = {path_of(keys): node for keys, node in nodes}
    leaves, structure = jax.tree.flatten_with_path(like, is_quantized)
    wanted = {path_of(keys): x for keys, x in leaves}
    missing, spare = (
        [path for path in here.keys() - there.keys() if not (path and _is_state(path, here))]
        for here, there in ((wanted, stored), (stored, wanted))
    )
    if missing:
        has = f"; it has {_listed(spare)}" if spare else ""
        raise CheckpointError(f"the checkpoint lacks {_listed(missing)}{has}")
    if spare and not partial:
        raise CheckpointError(
            f"the checkpoint also holds {_listed(spare)}; pass partial=True to leave that out"
        )

    def value(path: Path, x: Any) -> Any:
        name = "/".join(path) or "the checkpoint"
        found = _parsed(name, stored[path]) if path in stored else _fresh(path[-1], x)
        return (fitted_state if path and _is_state(path, wanted) else fitted)(name, found, x)

    return jax.tree.unflatten(structure, [value(path_of(keys), x) for keys, x in leaves])


def _to_state_dict(q: Quantized) -> dict[str, Any]:
    return {_header.to_key(Header.of(q)): arrays_of(q)}


def _from_state_dict(like: Quantized, state: Any) -> Any:
    name = serialization.current_path()
    if isinstance(state, Mapping) and not _is_tensor(state):
        raise CheckpointError(f"{name} must be a tensor, but the checkpoint has {sorted(state)}")
    return fitted(name, _parsed(name, state), like)


serialization.register_serialization_state(Quantized, _to_state_dict, _from_state_dict)
