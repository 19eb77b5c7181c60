"""The manual's recipes, on tools that print a sanitizer's messages and exit 0."""

import os
import re
from pathlib import Path

import pytest
import yaml
from bad_nights import arguments, finish, outcomes

GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "shell-commands.md"

CLEAN = {
    "compute-sanitizer": "========= ERROR SUMMARY: 0 errors\n"
    "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)",
    "mssanitizer": "[mssanitizer] Sanitizer finished on kernel softmax. No error detected.",
}
FINDINGS = {
    "compute-sanitizer": [
        "========= ERROR SUMMARY: 1 error",
        "========= ERROR SUMMARY: 20 errors",
        "========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)",
        "========= Error: process didn't terminate successfully",
    ],
    "mssanitizer": [
        "====== ERROR: illegal read of size 224",
        "a line with no end====== WARNING: out of bounds of size 32",
        "[mssanitizer] user program ./softmax exited abnormally",
        "[mssanitizer] user program ./softmax exited by signal(11)",
        "[mssanitizer] ERROR: --tool param is invalid",
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("tool", FINDINGS)
def test_the_recipe_fails_on_each_finding_and_passes_a_clean_program(tmp_path, tool):
    blocks = re.findall(r"```yaml\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    (suite,) = (yaml.safe_load(block) for block in blocks if f"run: {tool}" in block)
    (recipe,) = suite.pop("cases")
    (tmp_path / tool).write_text('#!/bin/sh\nprintf "%s\\n" "$SAYS"\n')
    (tmp_path / tool).chmod(0o755)
    said = [CLEAN[tool], *FINDINGS[tool]]
    cases = [recipe | {"name": str(n), "env": {"SAYS": text}} for n, text in enumerate(said)]
    environ = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    finish(*arguments(tmp_path, cases, **suite), exit_code=1, env=environ)
    seen = {(name[0], outcome) for name, outcome in outcomes(tmp_path).items()}
    assert seen == {("0", "passed"), *((str(n), "failed") for n in range(1, len(said)))}
