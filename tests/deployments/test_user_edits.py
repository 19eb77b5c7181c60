from npuflow.deployments.user_edits import with_edits_kept

AT_TWO = {"cron": "0 2 * * *", "timezone": "UTC"}
OURS = {"description": "Ours.", "tags": ["a"], "parameters": {"keep": 30, "jobs": "2"}}
OURS |= {"schedule": AT_TWO}


def edited():
    """What the server has after a user has been at it."""
    first = with_edits_kept(OURS, None)
    ours = first["schedules"][0] | {"schedule": AT_TWO | {"cron": "0 4 * * *"}, "active": False}
    return first | {
        "description": "Theirs.",
        "parameters": {"keep": 5, "jobs": "2", "retries": 1},
        "schedules": [{"schedule": {"interval": 60}, "active": True}, ours],
    }


def times(fields):
    return [(each["schedule"], each["active"]) for each in fields["schedules"]]


def test_edits_stay_while_our_own_values_are_the_same():
    again = with_edits_kept(OURS, edited())
    assert (again["description"], again["parameters"]) == ("Theirs.", edited()["parameters"])
    assert times(again) == times(edited())
    assert with_edits_kept(OURS, edited() | {"schedules": []})["schedules"] == []


def test_only_a_value_of_ours_that_has_changed_replaces_an_edit():
    changed = OURS | {"parameters": {"keep": 9}, "schedule": AT_TWO | {"timezone": "Asia/Tokyo"}}
    again = with_edits_kept(changed, edited())
    assert again["parameters"] == {"keep": 9, "retries": 1}
    assert times(again) == [
        ({"interval": 60}, True),
        ({"cron": "0 4 * * *", "timezone": "Asia/Tokyo"}, False),
    ]


def test_the_nightly_of_an_earlier_release_does_not_get_a_second_schedule():
    old = {"parameters": {"ref": "main"}, "schedules": [{"schedule": AT_TWO, "active": False}]}
    again = with_edits_kept(OURS, old)
    assert times(again) == [(AT_TWO, False)]
    assert again["parameters"] == {"ref": "main", **OURS["parameters"]}
