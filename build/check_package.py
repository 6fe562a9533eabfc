"""The built wheel, and an install from git, each run the demo from outside the checkout.

Each goes into a fresh environment that borrows this one's frameworks, but not its narrowcast.
The git install is of the last commit.
"""

import json
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = "narrowcast", "narrowcast_backends", "narrowcast_core"


def _run(folder: Path, *command: str | Path) -> str:
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        sys.exit(f"check_package: {complaint}")


def _wheel(folder: Path) -> Path:
    """Built from the source distribution, so that is checked too."""
    _run(folder, sys.executable, "-m", "build", "--quiet", "--outdir", folder, ROOT)
    (wheel,) = folder.glob("*.whl")
    _require(wheel.name.endswith("-py3-none-any.whl"), f"{wheel.name} is not pure Python")
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    source = {
        path.relative_to(top).as_posix()
        for top in (ROOT / "core", ROOT / "backends", ROOT / "frontends")
        for pattern in ("*.py", "py.typed")
        for path in top.rglob(pattern)
    }
    _require(shipped == source, f"the wheel and the source differ in {sorted(shipped ^ source)}")
    return wheel


def _demo(folder: Path, requirement: str, framework: str) -> None:
    home = folder / framework
    venv.create(home)
    python = home / "bin" / "python"
    _run(
        folder,
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "-q",
        "--no-deps",
        requirement,
    )
    # A folder named in a .pth file has its own .pth files left unread, the editable install's too.
    (site,) = home.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    for package in PACKAGES:
        found = _run(folder, python, "-c", f"import {package}; print({package}.__file__)")
        _require(found.startswith(str(home)), f"{package} was imported from {found}")
    command = (
        home / "bin" / "narrowcast",
        "demo",
        "--framework",
        framework,
        "--steps",
        "5",
        "--json",
    )
    losses = json.loads(_run(folder, *command))["losses"]
    _require(len(losses) == 5 and losses[-1] < losses[0], f"the demo's losses were {losses}")
    print(f"{requirement}: the demo runs in {framework}")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        _demo(folder, str(_wheel(folder)), "torch")
        _demo(folder, f"git+{ROOT.as_uri()}", "jax")


if __name__ == "__main__":
    main()
