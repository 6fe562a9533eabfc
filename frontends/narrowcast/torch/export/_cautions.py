"""Warnings of what an engine will refuse or misread, in a checkpoint that follows its format."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from narrowcast.torch.export._choice import EXPERT, STACKED, Choice, fused_with
from narrowcast.torch.export._formats import BLOCK, MODELOPT, TRANSFORMERS, VLLM, Format


class ExportWarning(UserWarning):
    """The result follows its format, but is not all that was meant, or not for every reader."""


def some(names: Sequence[str]) -> str:
    return repr(names[0]) + f" and {len(names) - 1} more" * (len(names) > 1)


def unshared(groups: Iterable[Collection[str]], form: Format) -> Iterator[str]:
    """Of layers that vLLM fuses, though they were quantized in different `groups`."""
    together = {name: set(group) for group in groups for name in group}
    apart = [name for name in together if {*fused_with(name, together)} - together[name]]
    if apart and (form.scheme == "nvfp4" or form == ("tensor", VLLM)):
        outcome = "misreads them" if form.scheme == "nvfp4" else "rounds them again"
        yield (
            f"vLLM runs {some(apart)} fused, under the largest of their tensor scales, and so "
            f"{outcome}; block scaling, row scaling and MXFP8 have no such scale"
        )


def cautions(choice: Choice, form: Format) -> Iterator[str]:
    """What a reader will refuse or get wrong, though the checkpoint follows its format."""
    shapes = choice.quantized
    if stacked := [name for name, reason in choice.left.items() if reason == STACKED]:
        yield f"stacked experts are not quantized, and stay as they were: {some(stacked)}"
    if choice.absent:
        yield f"the model's config calls for weights that are missing: {some(choice.absent)}"
    if form.scheme == "block":
        if ragged := [
            name for name in shapes if any(n > BLOCK and n % BLOCK for n in shapes[name])
        ]:
            yield (
                f"transformers misreads or refuses sides that are not multiples of {BLOCK} when it "
                f"dequantizes, as it does without an FP8 GPU: {some(ragged)}. "
                "narrowcast.torch.export.from_pretrained reads them"
            )
        inner = (name for name in shapes if fused_with(name, shapes)[-1] != name)
        if seams := [name for name in inner if shapes[name][0] % BLOCK]:
            yield (
                f"vLLM refuses to fuse layers whose outputs are not multiples of {BLOCK}: "
                f"{some(seams)}. It takes any width with one scale a tensor"
            )
    elif form.layout == TRANSFORMERS:
        yield f"vLLM names per-tensor scales differently; for it, pass layout={VLLM!r}"
        if any(map(EXPERT.search, shapes)):
            yield "transformers takes experts with one scale a tensor only when it dequantizes"
    elif form.layout in (VLLM, MODELOPT):
        yield "this layout is for vLLM: transformers would load its codes without their scales"
    if form.layout in (TRANSFORMERS, VLLM):
        endings = tuple(choice.left)
        if caught := [name for name in shapes if name.endswith(endings)]:
            yield (
                "on a GPU, transformers would take these for unquantized, since their names end "
                f"like a layer that is left: {some(caught)}. Skip them"
            )
