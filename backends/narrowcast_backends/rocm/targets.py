"""AMD's architectures. The tiles were chosen to compile without spills, and have not been timed."""

from dataclasses import replace

from narrowcast_backends.target import Target, Tile, Tiles

_CDNA = Tiles(
    amax=Tile(32, 256, 4),
    quantize=Tile(64, 128, 8),
    quantize_large=Tile(128, 128, 8),
    quantize_heavy=Tile(64, 64, 4),
    dequantize=Tile(32, 128, 4),
    matmul=Tile(128, 128, 8, 2),
    matmul_fast=Tile(128, 128, 8, 2),
    matmul_emulated=Tile(128, 64, 8, 1),
    matmul_skinny=Tile(32, 32, 4, 2),
    attention=Tile(128, 128, 4, 2),
)
_RDNA = replace(
    _CDNA,
    amax=Tile(32, 256, 8),
    quantize_heavy=Tile(64, 64, 8),
    matmul=Tile(128, 64, 8, 2),
    matmul_fast=Tile(128, 64, 8, 2),
    matmul_emulated=Tile(64, 32, 8, 1),
    attention=Tile(64, 128, 16, 1),
)
_KIB = 1024

# The compiler silently emulates a conversion that the chip lacks, so list only the real ones.
TARGETS = {
    target.arch: target
    for target in (
        Target("gfx90a", 64, 64 * _KIB, _CDNA),
        Target("gfx942", 64, 64 * _KIB, _CDNA, ("e4m3fnuz", "e5m2fnuz")),
        Target("gfx950", 64, 160 * _KIB, _CDNA, ("e4m3", "e5m2")),
        Target("gfx1100", 32, 64 * _KIB, _RDNA),
        Target("gfx1200", 32, 64 * _KIB, _RDNA),
        Target("gfx1201", 32, 64 * _KIB, _RDNA),
    )
}
