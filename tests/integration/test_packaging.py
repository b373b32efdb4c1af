import os
import subprocess
import sys
import zipfile
from pathlib import Path

from support.samples import TINY_OPTIONS


def test_wheel_outside_checkout_runs_simulation(images, tmp_path):
    build_command = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        tmp_path,
    ]
    subprocess.run(build_command, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "installed")
    code = """if True:
        import atexit, sys, wardround.cli
        list_files = lambda: {m.__file__ for n, m in sys.modules.items() if "wardround" in n}
        atexit.register(lambda: print(all("/installed/" in file for file in list_files())))
        wardround.cli.main()
    """
    process = subprocess.run(
        [sys.executable, "-c", code, "simulate", images, "--in-process", *TINY_OPTIONS],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "installed")},
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stdout.split()[-1]) == (0, "True"), process.stderr
