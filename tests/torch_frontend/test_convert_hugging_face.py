"""`convert` on Hugging Face models, tiny and randomly initialised, with their usual tools."""

import copy
import io

import pytest
import torch

import narrowcast.torch as te
from narrowcast import Cast
from narrowcast.recipe import CustomRecipe
from narrowcast.torch import _functional
from support import STEADY
from torch_support import DEVICE, assert_equal, error, history

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
accelerate = pytest.importorskip("accelerate")

TOKENS = torch.randint(64, (2, 12), generator=torch.Generator().manual_seed(0)).to(DEVICE)
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.1,
}


def build(family="llama", auto=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 4}
    config = transformers.AutoConfig.for_model(
        family, **(sizes if family == "gpt2" else SIZES), **options
    )
    model = auto.from_config(config).to(DEVICE)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:  # Gains of 1 and biases of 0 would hide their being dropped.
            parameter.data += torch.randn_like(parameter) / (4 if "weight" in name else 16)
    return model


def convert(model, recipe="current", **options):
    return te.convert(model, STEADY[recipe], emulate=True, **options)


def step(model):
    """The logits and the gradients."""
    model.zero_grad()
    output = model(input_ids=TOKENS, labels=TOKENS, use_cache=False)
    output.loss.backward()
    grads = [p.grad.flatten() for p in model.parameters() if p.requires_grad]
    return output.logits.detach(), torch.cat(grads)


def assert_close(got, want):
    """Some 15 FP8 products in a row, each 4% off, and twice as many for a gradient."""
    assert 0 < error(got[0], want[0]) < 0.15
    assert 0 < error(got[1], want[1]) < 0.25


@pytest.fixture
def fused(monkeypatch):
    """The decoder layers that have run the fused MLP."""
    owners, mlp = [], _functional.mlp
    monkeypatch.setattr(_functional, "mlp", lambda *rest: owners.append(rest[0]) or mlp(*rest))
    return owners


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"mlp_bias": True, "tie_word_embeddings": True}),
        ("mistral", {"hidden_act": "relu"}),
        ("ministral", {"hidden_act": "gelu_pytorch_tanh"}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_llama_families_are_fused(family, options, fused):
    stock, model, reports = build(family, **options), build(family, **options), []
    convert(model, "row", report=reports.append)
    assert reports[0].fused == ["model.layers.0", "model.layers.1"]
    assert reports[0].left == {"lm_head": "the model's output head"}
    assert list(model.state_dict()) == list(stock.state_dict())
    got = step(model)
    assert fused == list(model.model.layers)
    assert_close(got, step(stock))
    with te.autocast(enabled=False):
        assert_equal(step(model), step(stock))

    # Scales by rows do not notice that two weights are stacked, so unfused layers agree.
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda *_: None)
    assert error(step(model)[0], got[0]) < 0.01
    assert len(fused) == 2


def test_other_models_and_heads():
    stock, model, reports = build("gpt2").eval(), build("gpt2").eval(), []
    assert_close(step(convert(model, report=reports.append)), step(stock))
    assert len(reports[0].converted) == 4
    convert(build(auto=transformers.AutoModelForSequenceClassification), report=reports.append)
    assert [list(report.left) for report in reports] == [["lm_head"], ["score"]]


@pytest.mark.parametrize(
    ("part", "kind"),
    [
        ("post_attention_layernorm", "forward_pre"),
        ("mlp.act_fn", "forward"),
        ("mlp.up_proj", "full_backward"),
    ],
)
def test_fusing_bypasses_no_hook(part, kind, fused):
    model, calls = convert(build()), []
    layers = model.model.layers
    with getattr(layers[0].get_submodule(part), f"register_{kind}_hook")(
        lambda *_: calls.append(1)
    ):
        step(model)
    assert len(calls) == 1
    step(model)
    assert fused == [layers[1], *layers]


def test_what_cannot_be_fused_is_reported(fused):
    model, reports = build(), []
    model.model.layers[1].mlp.act_fn = torch.nn.Mish()
    step(convert(model, skip="layers.0.mlp.down_proj", report=reports.append))
    assert not fused
    assert reports[0].unfused == {
        "model.layers.0": "down_proj is wrapped or not converted",
        "model.layers.1": "Mish has no fused form",
    }
    model.model.layers[0].mlp.compile(backend="eager")
    convert(model, report=reports.append)
    assert "compiled" in reports[1].unfused["model.layers.0"]


def test_layers_that_accelerate_has_wrapped():
    def wrap(model):
        for module in model.model.layers.modules():
            accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())
        return model

    assert_equal(step(convert(wrap(build()))), step(wrap(convert(build()))))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    plain, model = convert(build(), "delayed"), convert(build(), "delayed")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for _ in range(2):
        assert_equal(step(model), step(plain))
    assert_equal(model.state_dict(), plain.state_dict())


def test_compiled_whole():
    plain, model = (convert(build(), "delayed") for _ in range(2))
    for each in plain, model:
        del each.model.layers[1]
    torch.compiler.reset()
    forward = torch.compile(lambda: model(TOKENS).logits, fullgraph=True, backend="eager")
    for _ in range(2):
        assert_equal(forward(), plain(TOKENS).logits)
    assert_equal(model.state_dict(), plain.state_dict())


def test_generate_with_and_without_a_cache():
    model = convert(build(), "row").eval()
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    cached, whole = (model.generate(TOKENS, use_cache=use, **options) for use in (True, False))
    assert_equal(cached.sequences, whole.sequences)
    assert 0 < error(cached.logits[0], build()(TOKENS).logits[:, -1]) < 0.15


def test_saving_and_copying(tmp_path):
    model, file = convert(build(tie_word_embeddings=True), "delayed"), io.BytesIO()
    step(model)
    model.save_pretrained(tmp_path)
    loaded, found = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert not found["missing_keys"]
    assert all("_extra_state" in key for key in found["unexpected_keys"])
    assert_equal(step(loaded.to(DEVICE)), step(build(tie_word_embeddings=True)))

    torch.save(model, file)
    file.seek(0)
    copies = copy.deepcopy(model), torch.load(file, weights_only=False)
    assert_equal([step(each) for each in copies], [step(model)] * 2)


@pytest.mark.parametrize("quantize", [False, True])
def test_loading_what_save_pretrained_wrote(quantize, tmp_path):
    def converted(device):
        model = build(tie_word_embeddings=True).to(device)
        return te.convert(model, STEADY["delayed"], emulate=True, quantize_weights=quantize)

    model, loaded, assigned = converted(DEVICE), converted(DEVICE), converted("meta")
    step(model)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    te.checkpoints.load(tmp_path / "model.safetensors.index.json", loaded)
    assigned.load_state_dict(model.state_dict(), assign=True)
    assert_equal([loaded.state_dict(), assigned.state_dict()], [model.state_dict()] * 2)
    assert_equal(step(loaded), step(model))


def test_a_custom_recipe_is_asked_for_each_projection_and_reported_unfused():
    names, reports = set(), []
    recipe = CustomRecipe(lambda role: names.add(role.name) or Cast("e4m3"))
    step(te.convert(build(), recipe, emulate=True, report=reports.append))
    assert {f"model.layers.1.mlp.{part}_proj" for part in ("gate", "up", "down")} <= names
    assert not reports[0].fused
    assert "CustomRecipe" in reports[0].unfused["model.layers.1"]


def test_trainer_learns_and_resumes(tmp_path):
    def train(resume=None):
        model = convert(build(), "delayed")
        settings = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,
            save_steps=2,
            logging_steps=1,
            learning_rate=0.01,
            dataloader_pin_memory=False,
        )
        rows = [{"input_ids": row, "labels": row, "unused": "text"} for row in TOKENS.cpu()]
        trainer = transformers.Trainer(model, settings, train_dataset=rows)
        trainer.train(resume)
        return model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    model, losses = train()
    assert losses[-1] < 0.8 * losses[0]
    assert len(history(model.model.layers[0], 3)) == 4
    assert_equal(train(str(tmp_path / "checkpoint-2"))[0].state_dict(), model.state_dict())


def test_lora_added_before_or_after(fused, tmp_path):
    def adapt(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))

    before, after = convert(adapt(build()), "delayed"), adapt(convert(build(), "delayed"))
    for model in before, after:
        base = {name: p.clone() for name, p in model.named_parameters() if "lora" not in name}
        optimizer, losses = torch.optim.Adam(model.parameters(), 0.02), []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(model(input_ids=TOKENS, labels=TOKENS).loss)
            losses[-1].backward()
            assert all(p.grad.any() for name, p in model.named_parameters() if "lora_B" in name)
            optimizer.step()
        assert losses[-1] < losses[0]
        assert_equal({name: model.get_parameter(name) for name in base}, base)
    assert_equal(step(before), step(after))
    assert not fused

    after.save_pretrained(tmp_path)
    want = step(peft.PeftModel.from_pretrained(build(), tmp_path, is_trainable=True))[0]
    assert 0 < error(after.merge_and_unload()(TOKENS).logits, want) < 0.25
    assert len(fused) == 2
