"""Build all of `all`, a few test programs at a time, while the first tests already run.

Two builds in one tree are not safe, and Ninja ignores the order of the targets that it is given.
So one loop reads ahead in the plan. A case's build stage only waits for its own targets.
"""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean

from npuflow.sources.ctest.project import CTestTree
from npuflow.sources.ctest.targets import Needs

_LEAST_GAIN = 0.1
"""As a share of the time that the rest of the build takes."""
_LEAST_WASTE = 0.05


class BuildLoop:
    def __init__(self, project: CTestTree, planned: Sequence[Needs]) -> None:
        assert project.builder
        self.test_times_s: list[float] = []
        self._project = project
        self._builder = project.builder
        self._planned = deque(_targets_of(planned))
        self._cases = Counter(needs for needs in planned if not needs.whole_build)
        self._awaited: list[Needs] = []
        self._served = 0
        self._building: set[str] = set()
        self._early_s: list[float] = []
        """When each build stage ended that did not have to wait for the end of this build."""
        self._progress = asyncio.Event()
        self._is_over = False

    async def run(self) -> None:
        builder, size = self._builder, float(self._builder.jobs)
        all_steps, started_s = builder.steps_left, time.monotonic()
        try:
            while not self._is_over:
                self._building, self._early_s = set(self._next_targets(size)), []
                began_s, cases = time.monotonic(), self._cases_built
                await builder.build(sorted(self._building), self._wake)
                await self._project.list_discovered()
                self._is_over |= builder.is_whole
                self._wake()
                waste = self._waste(began_s, self._cases_built - cases)
                size = self._next_size(all_steps, time.monotonic() - started_s, waste)
        finally:
            self.end()

    def end(self) -> None:
        self._is_over = True
        self._wake()

    async def wait(self, needs: Needs, is_ready: Callable[[], bool]) -> bool:
        """Have these targets built next. Return False if the loop was stopped first."""
        self._awaited.append(needs)
        while not (is_ready() or self._is_over):
            await self._progress.wait()
        self._awaited.remove(needs)
        self._served += 1
        if not self._building.isdisjoint(needs.targets):
            self._early_s.append(time.monotonic())
        return is_ready()

    def _wake(self) -> None:
        self._progress.set()
        self._progress.clear()

    def _next_targets(self, size: float) -> list[str]:
        builder, chosen, steps = self._builder, list[str](), 0
        known = builder.built | builder.base
        for name in self._most_wanted():
            more = builder.targets.with_dependencies([name], known)
            chosen += more
            known.update(more)
            steps += builder.steps(more)
            if steps >= size:
                break
        return chosen

    def _most_wanted(self) -> Iterator[str]:
        yield from _targets_of(self._awaited)
        while self._planned:
            yield self._planned.popleft()
        yield from sorted(self._builder.wanted)

    @property
    def _cases_built(self) -> int:
        return sum(count for needs, count in self._cases.items() if self._builder.has_built(needs))

    def _waste(self, started_s: float, cases: int) -> float:
        """1 if a build's cases all got ready at its end, and nearly 0 if they did so one by one."""
        now_s = time.monotonic()
        gained_s = sum(now_s - at_s for at_s in self._early_s)
        return max(_LEAST_WASTE, 1 - 2 * gained_s / max(cases * (now_s - started_s), 1e-9))

    def _next_size(self, all_steps: int, elapsed_s: float, waste: float) -> float:
        """Each build ends with idle cores, and the tests of the last one run alone.

        With n builds, that loses n * idle_s + waste * tests_s / n. The root below is the best n.
        """
        builder = self._builder
        left, jobs = builder.steps_left, builder.jobs
        done = all_steps - left
        if not (self.test_times_s and done):
            return max(jobs, done / 4)
        # The workers wait for the slowest of their last steps, which grows with their number.
        idle_s = elapsed_s * jobs / done * math.log(1 + jobs) / 2
        built = self._cases_built
        tests_per_case = max(1, self._served / max(built, 1))  # a placeholder stands for many
        tests_s = fmean(self.test_times_s) * tests_per_case * (self._cases.total() - built)
        tests_s /= max(1, len(self._project.catalog.cards))
        # One slow file can leave the cores idle for far longer, so a small gain is not worth it.
        is_worth_it = tests_s > _LEAST_GAIN * elapsed_s * left / done
        builds = math.sqrt(waste * tests_s / idle_s) if is_worth_it else 1
        # The first tests may have been the short ones, so the size only grows step by step.
        return max(jobs, min(left / max(builds, 1), 2 * done))


def _targets_of(needs: Iterable[Needs]) -> Iterator[str]:
    """It is no use to hurry the program of a test that waits for the whole build."""
    return (target for each in needs if not each.whole_build for target in each.targets)
