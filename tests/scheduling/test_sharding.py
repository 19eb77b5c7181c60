import random
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from npuflow.scheduling.sharding import split
from npuflow.scheduling.workload import Estimate, Pools, Workload
from npuflow.suites.case import Case, Step

STEP = (Step("step", "true"),)


def case(name, **fields):
    return Case(name, Path(), **{"build": STEP, "run": STEP} | fields)


def named_shares(cases, estimates, hosts):
    shares = split(Workload.of(cases, estimates), hosts)
    return [{cases[number].id for number in share} for share in shares]


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.integers(1, 40), st.integers(1, 5))
def test_every_case_is_on_one_host_with_its_kin_whatever_the_suites_order(seed, size, count):
    rng = random.Random(seed)
    cases = []
    for index in range(size):
        needs, after = (
            (rng.choice(cases).id,) if cases and rng.random() < 0.2 else () for _ in "na"
        )
        group = rng.choice(["x", "y", *[None] * 8])
        cases.append(case(f"c{index}", needs=needs, after=after, group=group))
    estimates = {c.id: Estimate(rng.choice([0, 1, 2.5]), rng.choice([0, 1, 7])) for c in cases}
    hosts = [Pools(rng.randint(1, 4), rng.randint(1, 3)) for _ in range(count)]

    shares = named_shares(cases, estimates, hosts)

    assert sorted(name for share in shares for name in share) == sorted(estimates)
    host_of = {name: host for host, share in enumerate(shares) for name in share}
    for one in cases:
        fellows = [other.id for other in cases if one.group and other.group == one.group]
        assert all(host_of[kin] == host_of[one.id] for kin in (*one.needs, *one.after, *fellows))
    assert named_shares(rng.sample(cases, size), estimates, hosts) == shares


def test_work_follows_the_pool_that_limits_the_suite():
    cases = [case(f"c{index}") for index in range(80)]
    hosts = [Pools(jobs=6, cards=1), Pools(jobs=2, cards=3)]

    def sizes(estimate):
        return list(map(len, named_shares(cases, {c.id: estimate for c in cases}, hosts)))

    assert sizes(Estimate(build_s=0.1, run_s=10)) == [20, 60]
    assert sizes(Estimate(build_s=10, run_s=0.1)) == [60, 20]


def test_a_long_case_gets_a_host_to_itself():
    cases = [case(name) for name in "abcde"]
    estimates = {name: Estimate(0, 40 if name == "c" else 10) for name in "abcde"}
    assert named_shares(cases, estimates, [Pools(1, 1)] * 2) == [{"c"}, set("abde")]


def test_cases_timed_at_zero_are_still_spread():
    cases = [case(f"c{index}") for index in range(9)]
    assert list(map(len, named_shares(cases, {}, [Pools(1, 1)] * 3))) == [3, 3, 3]


def test_a_host_with_no_card_gets_only_cases_that_need_none():
    cases = [case("a"), case("b"), case("cpu", cards=0)]
    estimates = {c.id: Estimate(1, 1) for c in cases}
    assert named_shares(cases, estimates, [Pools(64, 0), Pools(1, 1)]) == [{"cpu"}, {"a", "b"}]
