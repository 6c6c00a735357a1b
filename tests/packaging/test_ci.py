""".ci/run, with stages that do nothing but pass or fail."""

import re
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / ".ci/run"


@pytest.mark.skipif(not SCRIPT.exists(), reason="an sdist has no .ci/")
@pytest.mark.parametrize("failing", [None, "install", "tests", "debian"])
def test_a_failure_in_the_middle_of_any_stage_fails_the_run(failing, tmp_path):
    def stub(found):
        return f"stage_{found[1]}() {{ {'false' if found[1] == failing else 'true'}; echo {found[1]} ended; }}"

    (copy := tmp_path / "run").write_text(re.sub(r"(?ms)^stage_(\w+)\(\) \{$.*?^\}$", stub, SCRIPT.read_text("utf-8")))
    settings = {"CI_WORK": tmp_path / "work", "PATH": "/usr/bin:/bin"}
    done = subprocess.run(["bash", copy], env=settings, capture_output=True, text=True, timeout=60)
    assert (done.returncode != 0) == (failing is not None)
    assert ("tests ended" in done.stdout) == (failing not in ("install", "tests"))
