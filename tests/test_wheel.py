import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_the_wheel_trains_and_reports_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    presets = [sorted(path.name for path in (root / "configs").iterdir()) for root in (ROOT, tmp_path / "site/lit_moe")]
    assert presets[0] == presets[1]

    script = """
from lit_moe.cli import main, __file__ as path
main("fit --config hybrid --config debug --data.corpus python_docs --model.n_layers 1 --run_dir run".split())
main("report run --brief --output report.html".split())
print(path)
"""
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert Path(done.stdout.splitlines()[-1]).is_relative_to(tmp_path)
    assert "val/loss" in (tmp_path / "report.html").read_text(encoding="utf-8")
