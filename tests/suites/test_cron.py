import pytest

from npuflow.suites.cron import checked_cron

GOOD = ["0 2 * * *", "*/15 22-2 * * MON-fri", "0 0 L * ?", "0 0 29 feb *", "5,35 1 1-7/2 1,jul 7"]
GOOD += ["0 0 * * 5#3", "0 0 * * L5", "@daily"]
BAD = [
    "99 2 * * *",
    "0 24 * * *",
    "0 0 0 * *",
    "0 0 32 * *",
    "0 0 * 13 *",
    "0 0 * * 8",
    "0 0 * * x",
]
BAD += ["*/0 * * * *", "0 jan * * *", "1,,2 * * * *", "@often", "0 2 * *"]


def is_accepted(check, text):
    try:
        check(text)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("text", GOOD + BAD)
def test_a_cron_line_is_judged_by_its_values(text):
    assert is_accepted(checked_cron, text) == (text in GOOD)


@pytest.mark.slow
def test_prefect_accepts_every_line_that_we_do():
    from prefect.client.schemas.schedules import CronSchedule

    assert [text for text in GOOD if not is_accepted(lambda t: CronSchedule(cron=t), text)] == []
