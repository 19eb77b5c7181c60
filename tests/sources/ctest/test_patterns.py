import json
import subprocess
from random import Random

import pytest

from npuflow.sources.ctest.patterns import matches

BRACKETS = ("[ab]", "[^a]", "[]a]", "[a-c]", "[b-]", "[a-b-d]", "[--a]", "[c-a]", "[^]", "[")
PIECES = (*"aaabb..*+?|()^$-]", *BRACKETS, r"\.", r"\d", "(a|b)", "(a|)", "(b*)", "{1}")


@pytest.mark.slow
def test_generated_patterns_match_as_in_cmake(tmp_path):
    rng = Random(2)
    texts = ["", *("".join(rng.choices("aabcd.-]\n", k=1 + n % 5)) for n in range(19))]
    patterns = ["".join(rng.choices(PIECES, k=rng.randint(1, 5))) for _ in range(600)]
    script = tmp_path / "match.cmake"
    script.write_text(
        "".join(
            f'set(t {json.dumps(text)})\nif(t MATCHES "${{pattern}}")\nmessage({n})\nendif()\n'
            for n, text in enumerate(texts)
        )
    )
    answers = []
    for pattern in patterns:  # one that is not valid ends the script, and so matches nothing
        command = ["cmake", f"-Dpattern={pattern}", "-P", script]
        said = subprocess.run(command, capture_output=True, text=True).stderr
        answers.append([int(n) for n in said.split("\n") if n.isdecimal()])

    assert dict(zip(patterns, answers, strict=True)) == {
        pattern: [n for n, text in enumerate(texts) if matches([pattern], text.encode())]
        for pattern in patterns
    }
    assert sum(map(bool, answers)) > 200


def test_a_pattern_that_would_backtrack_for_ever_gets_its_answer():
    assert not matches(["(a+)+b"], b"a" * 100_000)


def test_a_pattern_matches_bytes_as_in_cmake():
    assert matches(["^é..$"], "éé".encode())
    assert matches(["a.b"], b"a\xffb")
