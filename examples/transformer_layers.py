"""Loads a Llama model's weights into narrowcast's TransformerLayers, and compares the logits."""

from typing import Any

import _arguments
import _inputs
import torch

import narrowcast.torch as te

NAMES = {
    "self_attention.layernorm_qkv.layer_norm_weight": ["input_layernorm"],
    "self_attention.layernorm_qkv.query_weight": ["self_attn.q_proj"],
    "self_attention.layernorm_qkv.key_weight": ["self_attn.k_proj"],
    "self_attention.layernorm_qkv.value_weight": ["self_attn.v_proj"],
    "self_attention.proj.weight": ["self_attn.o_proj"],
    "layernorm_mlp.layer_norm_weight": ["post_attention_layernorm"],
    "layernorm_mlp.fc1_weight": ["mlp.gate_proj", "mlp.up_proj"],
    "layernorm_mlp.fc2_weight": ["mlp.down_proj"],
}
"""Each of our parameters, and the modules of a decoder layer whose weights it stacks."""

TOLERANCE = 1e-4
"""Of the logits' relative error in float32, where only the order of the sums differs."""


def block_from(original: Any, config: Any) -> te.TransformerLayer:
    block = te.TransformerLayer(
        config.hidden_size,
        config.intermediate_size,
        config.num_attention_heads,
        num_gqa_groups=config.num_key_value_heads,
        kv_channels=config.head_dim,
        layernorm_epsilon=config.rms_norm_eps,
        hidden_dropout=0.0,
        attention_dropout=config.attention_dropout,
        normalization="RMSNorm",
        activation="swiglu",
        bias=False,
        attn_input_format="bshd",
        device="meta",
    )
    weights = {
        ours: torch.cat([original.get_submodule(name).weight for name in theirs])
        for ours, theirs in NAMES.items()
    }
    block.load_state_dict(weights, assign=True)
    return block


class Llama(torch.nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        config, body = original.config, original.model
        self.embedding, self.head = body.embed_tokens, original.lm_head
        self.blocks = torch.nn.ModuleList(block_from(layer, config) for layer in body.layers)
        self.norm = te.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.norm.load_state_dict(body.norm.state_dict())
        self.rope = te.RotaryPositionEmbedding(config.head_dim)
        self.rope.inv_freq.copy_(body.rotary_emb.inv_freq)  # With Llama 3's rescaling, if any.

    def forward(self, tokens: torch.Tensor) -> Any:
        x, angles = self.embedding(tokens), self.rope(tokens.shape[1])
        for block in self.blocks:
            x = block(x, rotary_pos_emb=angles)
        return self.head(self.norm(x))


def check(config: Any) -> None:
    wanted = {
        "model_type": "llama",
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
    }
    for name, value in wanted.items():
        if (found := getattr(config, name, None)) != value:
            _arguments.fail(f"this example needs a model with {name}={value!r}; got {found!r}")


@torch.no_grad()
def main() -> None:
    parser = _inputs.parser(__doc__, length=256)
    parser.add_argument("--recipe", choices=_arguments.RECIPES, help="default: this machine's")
    arguments = parser.parse_args()
    original, _, rows = _inputs.load(arguments, 1)
    check(original.config)
    model, tokens = Llama(original).eval().requires_grad_(False), rows[:1].to(original.device)
    want = original(tokens).logits

    def compare(label: str, got: torch.Tensor) -> float:
        error = float((got - want).norm() / want.norm())
        alike = (got.argmax(-1) == want.argmax(-1)).float().mean()
        print(f"{label}: relative error {error:.1e}, the same top token at {alike:.0%} of places")
        return error

    if not compare("quantization off", model(tokens)) < TOLERANCE:
        _arguments.fail(
            "the logits differ: this model has a feature that the example does not copy"
        )

    recipe = _arguments.RECIPES.get(arguments.recipe) or te.get_default_recipe()
    for _ in range(2 if recipe.plan().delayed else 1):  # A first pass fits the delayed scales.
        with torch.enable_grad(), te.autocast(recipe=recipe, emulate=True):
            got = model(tokens)
    compare(type(recipe).__name__, got)


if __name__ == "__main__":
    main()
