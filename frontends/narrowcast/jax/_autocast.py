"""The context that turns quantization on for the Flax modules."""

import contextlib
from collections.abc import Iterator

import jax

from narrowcast.jax._host import capabilities
from narrowcast.jax._mesh import MeshResource, global_shard_guard
from narrowcast_backends import dispatch
from narrowcast_core.checks import check_flag
from narrowcast_core.plan import Recipe, Setting, check_recipe
from narrowcast_core.rules import needs_name

_active = jax.make_user_context(None)  # Part of the key of every jit cache.


def active() -> Setting | None:
    return _active.value  # type: ignore[no-any-return]


def within(setting: Setting | None) -> contextlib.AbstractContextManager[None]:
    return _active(setting)  # type: ignore[no-any-return]


def make_setting(recipe: Recipe | None, emulate: bool) -> Setting:
    check_flag("emulate", emulate)
    recipe = capabilities().default_recipe() if recipe is None else check_recipe(recipe)
    setting = Setting.of(recipe, emulate)
    dispatch.current().admit_if_forced(setting)
    return setting


def setting_for(recipe: Recipe | None, emulate: bool) -> Setting:
    """Without a recipe, that of `autocast`; outside it, the default."""
    around = active()
    if recipe is None and around:
        return around._replace(emulate=around.emulate or emulate)
    return make_setting(recipe, emulate or bool(around and around.emulate))


def for_layer(setting: Setting, name: str | None) -> Setting:
    if name is None and needs_name(setting):
        raise ValueError(
            "rules go by name, and this layer has none; call narrowcast.jax.nnx.name_layers(model)"
            " for an NNX model, or give create_set a name="
        )
    return setting.for_layer(name or "")


@contextlib.contextmanager
def autocast(
    enabled: bool = False,
    recipe: Recipe | None = None,
    mesh_resource: MeshResource | None = None,
    *,
    emulate: bool = False,
) -> Iterator[None]:
    """Quantizes the narrowcast modules that are traced inside it. Changing it retraces.

    Args:
        enabled: off by default, as in Transformer Engine's JAX interface.
        recipe: by default, MXFP8 where it is native, else current scaling.
        mesh_resource: which mesh axes split what, even if not `enabled`. None keeps those in force.
        emulate: allows a recipe that is not native on this GPU, which otherwise raises.
    """
    if isinstance(enabled, Recipe):
        raise TypeError(f"the first argument is `enabled`; write autocast(True, {enabled!r})")
    if recipe is not None:
        check_recipe(recipe)
    setting = make_setting(recipe, emulate) if enabled else None
    with global_shard_guard(mesh_resource), _active(setting):
        yield


def fp8_autocast(
    enabled: bool = False,
    fp8_recipe: Recipe | None = None,
    mesh_resource: MeshResource | None = None,
    *,
    emulate: bool = False,
) -> contextlib.AbstractContextManager[None]:
    """The older spelling of `autocast`."""
    return autocast(enabled, fp8_recipe, mesh_resource, emulate=emulate)
