"""NVIDIA's architectures.

The quantizers' tiles on sm90 are those of a prototype that moved 2.65 to 2.82 TB/s on an H100.
The rest were chosen to compile without spills, and have not been timed.
"""

from dataclasses import replace

from narrowcast_backends.target import Target, Tile, Tiles

_SMALL = Tiles(
    amax=Tile(32, 256, 8),
    quantize=Tile(64, 128, 8),
    quantize_large=Tile(128, 128, 8, registers=128),
    quantize_heavy=Tile(64, 64, 8),
    dequantize=Tile(32, 128, 4),
    matmul=Tile(128, 64, 8, 3),
    matmul_fast=Tile(128, 64, 8, 3),
    matmul_emulated=Tile(128, 64, 8, 2),
    matmul_skinny=Tile(64, 64, 4, 4),
    attention=Tile(64, 128, 8, 2),
)
_LARGE = replace(_SMALL, matmul=Tile(128, 128, 8, 3), matmul_fast=Tile(128, 128, 8, 3))
_HOPPER = replace(_LARGE, matmul_fast=Tile(128, 256, 8, 3), attention=Tile(128, 128, 8, 3))

# Before sm90, Triton reaches FP8 through fp16, and so rounds twice.
_OCP = "e4m3", "e5m2"
_BLACKWELL = *_OCP, "e2m1"
_KIB = 1024

TARGETS = {
    target.arch: target
    for target in (
        Target("sm80", 32, 163 * _KIB, _SMALL),
        Target("sm86", 32, 99 * _KIB, _SMALL),
        Target("sm87", 32, 163 * _KIB, _SMALL),
        Target("sm89", 32, 99 * _KIB, _SMALL),
        Target("sm90", 32, 227 * _KIB, _HOPPER, _OCP),
        Target("sm100", 32, 227 * _KIB, _LARGE, _BLACKWELL),
        Target("sm103", 32, 227 * _KIB, _LARGE, _BLACKWELL),
        Target("sm110", 32, 227 * _KIB, _LARGE, _OCP),
        Target("sm120", 32, 99 * _KIB, _SMALL, _BLACKWELL),
        Target("sm121", 32, 99 * _KIB, _SMALL, _BLACKWELL),
    )
}
