"""Maps algorithms/ and config/ into the package, and installs the import hook. The metadata is in pyproject.toml."""

import shutil
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

HOOK = "_usb_simis_autoload"
ALGORITHM_PACKAGES = [f"usb_simis.{name}" for name in find_packages(include=["algorithms*"])]


class BuildWithHook(build_py):
    """Adds a .pth file, and a stand-alone copy of the hook so that Python still starts cleanly if a checkout moves."""

    def run(self) -> None:
        super().run()
        # An editable wheel takes nothing from build_lib.
        target = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        target.mkdir(parents=True, exist_ok=True)
        shutil.copyfile("usb_simis/_autoload.py", target / f"{HOOK}.py")
        (target / "usb_simis.pth").write_text(f"import {HOOK}; {HOOK}.install()\n")


setup(
    packages=[*find_packages(include=["usb_simis*"]), "usb_simis.config", *ALGORITHM_PACKAGES],
    package_dir={"usb_simis": "usb_simis", "usb_simis.algorithms": "algorithms", "usb_simis.config": "config"},
    package_data={"usb_simis": ["py.typed"], "usb_simis.reports": ["templates/*"], "usb_simis.config": ["**/*.yaml"]},
    cmdclass={"build_py": BuildWithHook},
)
