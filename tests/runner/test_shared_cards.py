"""Cases that take a share of a card."""

import pytest
from bad_nights import arguments, case, finish, outcomes, until
from process_marks import STRAYS

STRAY_LIVES = "kill -0 $(cat pid)"


@pytest.mark.slow
def test_a_timeout_or_a_clean_up_spares_the_neighbour_and_the_probe_waits_for_it(tmp_path):
    others_ended = "until [ $(grep -c stage_ended out/journal.jsonl) = 2 ]; do sleep 0.02; done"
    neighbour = f"touch here; {STRAYS['a full daemon']}; {others_ended}; {STRAY_LIVES} && rm here"
    cases = [
        case("neighbour", neighbour, cards=0.5),
        case("leaks", f"{until('pid')}; (env -i setsid sleep 300 >&- 2>&- &)", cards=0.25),
        case("hangs", f"{until('pid')}; sleep 300", cards=0.25, timeout=1),
        case("whole", "[ ! -e here ]"),
    ]
    probe = "[ ! -e here ] && touch probed"
    finish(*arguments(tmp_path, cases, probe=probe), exit_code=1)
    assert outcomes(tmp_path) == {
        "hangs": "timed_out",
        "leaks": "leaky",
        "neighbour": "leaky",
        "whole": "passed",
    }
    assert (tmp_path / "probed").exists()
