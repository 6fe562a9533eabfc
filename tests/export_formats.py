"""Tiny Hugging Face models, and each checkpoint format read as its own documents say."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

transformers = pytest.importorskip("transformers")

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
TOKENS = torch.arange(8)[None]
INDEX = "model.safetensors.index.json"
UP = "model.layers.0.mlp.up_proj"
QKV = [f"model.layers.0.self_attn.{part}_proj" for part in "qkv"]


def build(family="llama", width=128, inner=256, dtype=torch.float32, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"hidden_size": width, "intermediate_size": inner, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, pad_token_id=0, **sizes | options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def tensors_in(folder):
    shards = map(load_file, sorted(folder.glob("*.safetensors")))
    return functools.reduce(dict.__or__, shards)


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def write(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def _spread(scale, block, shape):
    scale = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return scale[: shape[0], : shape[1]]


def weight_of(tensors, name, config):
    """In float32. The names, dtypes and shapes must be those that the config implies."""

    def take(leaf, dtype, *shapes):
        tensor = tensors[f"{name}.{leaf}"].cpu()
        assert tensor.dtype == dtype
        assert not shapes or tuple(tensor.shape) in shapes
        return tensor

    kind = config.get("quant_algo") or config.get("format") or config["quant_method"]
    if "nvfp4" in kind.lower():
        ours = config["quant_method"] == "modelopt"
        packed = take("weight" if ours else "weight_packed", torch.uint8).long()
        codes = E2M1[torch.stack([packed & 15, packed >> 4], 2).flatten(1)]
        rows, cols = codes.shape
        scale = take("weight_scale", torch.float8_e4m3fn, (rows, cols // 16)).float()
        values = codes * _spread(scale, (1, 16), codes.shape)
        if ours:
            return values * take("weight_scale_2", torch.float32, ())
        return values / take("weight_global_scale", torch.float32, (1,))
    codes = take("weight", torch.float8_e4m3fn).float()
    rows, cols = codes.shape
    if "mxfp8" in kind.lower():
        byte = take("weight_scale", torch.uint8, (rows, cols // 32))
        return codes * _spread(torch.exp2(byte.double() - 127).float(), (1, 32), codes.shape)
    if kind == "float-quantized":
        group = config["config_groups"]["group_0"]
        strategies = [group[key]["strategy"] for key in ("weights", "input_activations")]
        assert strategies == ["channel", "token"]
        return codes * take("weight_scale", torch.float32, (rows, 1))
    if config["weight_block_size"] is None:
        leaf = "weight_scale" if f"{name}.weight_scale" in tensors else "weight_scale_inv"
        return codes * take(leaf, torch.float32, ())
    assert config["weight_block_size"] == [128, 128]
    scale = take("weight_scale_inv", torch.float32, (-(-rows // 128), -(-cols // 128)))
    return codes * _spread(scale, (128, 128), codes.shape)


def weights_in(folder):
    """The quantized layers' values, by the layer's name."""
    return weights_of(tensors_in(folder), config_in(folder)["quantization_config"])


def weights_of(tensors, config):
    names = {key.rpartition(".")[0] for key in tensors if ".weight_scale" in key}
    return {name: weight_of(tensors, name, config) for name in names}


def same_bytes(got, want):
    assert got.keys() == want.keys()
    for name, tensor in got.items():
        assert (tensor.dtype, tensor.shape) == (want[name].dtype, want[name].shape), name
        sides = (x.cpu().reshape(-1).view(torch.uint8) for x in (tensor, want[name]))
        assert torch.equal(*sides), name
