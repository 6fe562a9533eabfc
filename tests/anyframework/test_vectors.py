"""Other projects' outputs, bit for bit. The data is kept outside the repository."""

import json

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import pytest
from safetensors.numpy import load_file

import narrowcast as nc
from narrowcast_backends import dispatch
from support import ROOT

FOLDER = ROOT.parent / "shared" / "vectors"
pytestmark = [
    pytest.mark.backend,
    pytest.mark.skipif(not FOLDER.is_dir(), reason=f"no test vectors in {FOLDER}"),
]


def cast_of(case):
    options = case["options"]
    if "scale_rule" in options:
        rule = f"mx_{options['scale_rule']}"
    else:
        rule = "nvfp4" if case["scheme"] == "nvfp4" else "pow2" if options["pow2"] else "float32"
    return nc.Cast(case["format"], case["block"], rule, options.get("amax_epsilon", 0.0))


@pytest.mark.parametrize("scheme", ["current", "rowwise", "block", "mxfp8", "mxfp4", "nvfp4"])
def test_vectors(framework, framework_name, scheme):
    def parts(x, cast):
        q = nc.quantize(x, cast)
        values = q.dequantize(framework.HOST.xp.float32)
        return {
            "codes": q.codes(),
            "scale": q.scales(),
            "tensor_scale": q.tensor_scale(),
            "dequantized": values,
        }

    ways = [parts]
    if framework_name == "jax":
        import jax

        ways.append(jax.jit(parts, static_argnums=1))
    tensors, wrong = load_file(FOLDER / "quantize.safetensors"), []
    cases = [c for c in json.loads((FOLDER / "cases.json").read_text()) if c["scheme"] == scheme]
    for i, case in enumerate(cases):
        x = tensors[f"{case['name']}/x"]
        x = framework.move(framework.array(x.astype("float32"), x.dtype.name))
        if case["fp32_subnormals"] and framework_name == "jax" and x.device.platform == "cpu":
            continue  # XLA flushes them there.
        # Eagerly, JAX jits each op by itself. XLA cannot rewrite a kernel, so there a sample of
        # the cases is enough to jit whole.
        for way in ways if dispatch.current().backend is None or i % 8 == 0 else ways[:1]:
            for part, got in way(x, cast_of(case)).items():
                want = tensors.get(f"{case['name']}/{part}")
                if want is not None:
                    got = framework.numpy(got)
                    if (got.shape, got.dtype, got.tobytes()) != (
                        want.shape,
                        want.dtype,
                        want.tobytes(),
                    ):
                        wrong.append((case["name"], part))
    assert cases
    assert not wrong
