"""`python tests/offline.py FOLDER` makes an environment of this checkout and this Python's packages.

It is an editable install that needs neither pip nor a build backend, and leaves this Python as it is.
"""

import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def make_environment(folder):
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, packages = (
        pyproject["project"],
        pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"],
    )
    venv.create(folder, clear=True, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    paths = [*(str((ROOT / package).parent) for package in packages), *sys.path[1:]]
    (site / "checkout.pth").write_text("\n".join(paths))

    (info := site / "{name}-{version}.dist-info".format_map(project)).mkdir()
    (info / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n".format_map(project)
    )
    with (info / "entry_points.txt").open("w") as file:
        for group, points in project["entry-points"].items():
            print(f"[{group}]", *map(" = ".join, points.items()), sep="\n", file=file)
    for name, target in project["scripts"].items():
        module, function = target.split(":")
        script = folder / "bin" / name
        script.write_text(f"#!{folder}/bin/python\nfrom {module} import {function}\n{function}()\n")
        script.chmod(0o755)


if __name__ == "__main__":
    make_environment(Path(sys.argv[1]).resolve())
