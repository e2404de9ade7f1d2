import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# `bash` and `python` fences run as they stand. `sh` and `console` ones need a cluster, an account or minutes.
FENCE = re.compile(r"^```(bash|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
RUNNABLE = [page for page in PAGES if "```bash" in page.read_text(encoding="utf-8")]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="the commands are for bash")
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_a_pages_commands_and_examples_run(page, tmp_path):
    fences = FENCE.findall(page.read_text(encoding="utf-8"))
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, interpreter in [("bash", ["bash", "-ec"]), ("python", [sys.executable, "-c"])]:
        script = "".join(code for name, code in fences if name == language)
        done = subprocess.run([*interpreter, script], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_picture_exists(page):
    targets = re.findall(r"\]\(([^):#]+)[)#]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_lit_moe_commands_that_are_too_long_to_run_at_least_parse(capsys):
    from lit_moe.cli import main

    text = "".join(page.read_text(encoding="utf-8") for page in PAGES).replace("\\\n", "")
    lines = re.findall(r"lit[-_]moe (fit[^#\n]*)", "".join(re.findall(r"^```sh\n(.*?)^```", text, re.M | re.S)))
    assert len(lines) > 5
    for line in (line for line in lines if "--ckpt_path" not in line):
        with pytest.raises(SystemExit, match="0"):
            main([*line.split(), "--print_config"])
