"""A `jit` for tests on tiny arrays, which spend their time in the compiler."""

import functools

import jax


@functools.cache
def _options():
    """Those that this version of XLA has."""
    known = {}
    for name, value in (
        ("xla_backend_optimization_level", 0),
        ("xla_cpu_use_fusion_emitters", False),
    ):
        try:
            jax.jit(lambda: 0, compiler_options={name: value})()
        except jax.errors.JaxRuntimeError:
            continue
        known[name] = value
    return known


def jit(function, **options):
    """It cannot be called inside another `jit`."""
    return jax.jit(function, compiler_options=_options(), **options)
