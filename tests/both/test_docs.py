"""The documentation's code and the examples run, and the links lead somewhere."""

import re
import runpy

import pytest

from narrowcast.cli import main
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = {
    page: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S) for page in PAGES
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SAMPLES[page]], ids=lambda page: page.name
)
def test_samples_run(page, tmp_path):
    script = tmp_path / f"{page.stem}_samples.py"  # A real file, since Triton reads its source.
    script.write_text(code := "\n".join(SAMPLES[page]))
    if "import transformers" in code:
        pytest.importorskip("transformers")
    assert any(not name.startswith("__") for name in runpy.run_path(str(script)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", prose(page)):
        yield page.parent / (target or page.name), anchor


def test_links():
    found = {(page.name, *link) for page in PAGES for link in links(page)}
    assert any(anchor for _, _, anchor in found)
    assert not [
        (name, target.name, anchor)
        for name, target, anchor in found
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


def test_the_readme_lists_every_page():
    assert not set(PAGES[1:]) - {target for target, _ in links(PAGES[0])}


def test_the_api_reference_is_that_of_the_code():
    pages = runpy.run_path(str(ROOT / "build" / "api_reference.py"))["pages"]()
    assert {page.name for page in pages} == {page.name for page in ROOT.glob("docs/api*.md")}
    for page, text in pages.items():
        assert page.read_text() == text, "run python build/api_reference.py"


def test_the_table_of_bytes_is_the_calculated_one():
    traffic = runpy.run_path(str(ROOT / "benchmarks" / "traffic.py"))
    assert traffic["table"]() in (ROOT / "docs" / "distributed.md").read_text()
    # Llama-3-8B has 8.03e9 parameters, of which 1.05e9 are gathered once instead of twice.
    plain = traffic["received"](traffic["MODELS"][0], 8, None)
    assert plain == pytest.approx((6 * 8.03e9 - 2 * 1.05e9) * 7 / 8, rel=1e-3)


LINE = "to be or not that is the question whether tis nobler in mind suffer é"
WORDS = LINE.split()
EXAMPLES = {
    "advise": ("--recipes mxfp4 current --budgets 0.1 --windows 1", r"budget 0.1 +\d+\.\d\d "),
    "finetune": ("--steps 5 --recipe delayed --lora 2 --output tuned", "step 5: loss"),
    "own_kernel": (None, r"PyTorch (\S+)\d, JAX \1\d\n.* by 0\.0\d%"),
    "own_recipe": (None, "own "),
    "perplexity": ("--windows 2 --recipes delayed mxfp4", r"mxfp4 +\d+\.\d\d +[+-]"),
    "transformer_layers": ("--recipe delayed", r"off: relative error \d\.\de-0[6-9]"),
}
"""The arguments of each, if it takes a model, and something that it prints."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a text, and a tiny random Llama with a tokenizer of its words."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("examples")
    (folder / "text.txt").write_text(f"{LINE}\r\n" * 8, "utf-16")
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "model")
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    return folder


@pytest.fixture
def run_example(folder, monkeypatch):
    def run(name, arguments, model=True):
        common = "--model model --text text.txt --length 16" if model and arguments else ""
        monkeypatch.setattr("sys.argv", [name, *common.split(), *(arguments or "").split()])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")

    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(ROOT / "examples")
    return run


TESTED_ELSEWHERE = {"encoder", "llama_parallel", "moe"}


@pytest.mark.parametrize(
    "name", sorted({path.stem for path in ROOT.glob("examples/[!_]*.py")} - TESTED_ELSEWHERE)
)
def test_examples_run(name, run_example, capsys):
    arguments, expected = EXAMPLES[name]
    run_example(name, arguments)
    assert re.search(expected, capsys.readouterr().out)


def test_the_mixture_of_experts_learns_as_well_when_quantized(run_example, capsys):
    run_example("moe", "--steps 20 --width 32 --experts 3 --length 16", model=False)
    plain, block = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert plain < 4.5  # A guess scores log(256), or 5.5.
    assert block == pytest.approx(plain, rel=0.01)


def test_perplexity_of_exports(run_example, capsys):
    for name in "block", "current", "mxfp8", "nvfp4":
        assert main(["export", "model", name, "--recipe", name]) == 0
    run_example("perplexity", "--windows 2 --exported block current mxfp8 nvfp4")
    changes = re.findall(r"^\w+ +\d+\.\d\d +([+-]\d+\.\d\d)%$", capsys.readouterr().out, re.M)
    assert [0 < abs(float(change)) < 20 for change in changes] == [True] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--text absent.txt", "cannot read --text 'absent.txt'"),
        ("--model .", "--model '.' must be a causal language model"),
        ("--windows 2 --exported model", "--exported 'model' must be an export"),
        ("--windows 9", "the text has 120 tokens, and 10 x 16 are needed"),
    ],
)
def test_examples_refuse_bad_input(arguments, message, run_example):
    with pytest.raises(SystemExit, match=message):
        run_example("perplexity", arguments)
