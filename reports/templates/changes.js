// The top of the history page: what has lately changed, under the run in which it began.

(() => {
  const [LINES, NAMES] = [8, 4];
  const change = ({ before, now }) => (before ? ` (${now > before ? "+" : ""}${percent((now - before) / Math.abs(before))})` : "");
  const KINDS = [
    ["Newly failing", "failed", ({ course }) => (course.is_newly_failing ? [[course.failing_since, ""]] : [])],
    ["Newly flaky", "flaky", ({ course }) => (course.is_newly_flaky ? [[course.flaky_since, ""]] : [])],
    ["Slower", "warn", ({ trends }) => trends.filter(({ metric }) => metric === null).map(told)],
    ["Metric changed", "warn", ({ trends }) => trends.filter(({ metric }) => metric !== null).map(told)],
  ];

  function told(trend) {
    const show = trend.metric === null ? duration : number;
    return [trend.since, ` ${trend.metric ?? ""} ${show(trend.before)} → ${show(trend.now)}${change(trend)}`];
  }

  function line(title, look, since, found) {
    const link = (text, items) => element("a", { href: "#list", onclick: (event) => {
      event.preventDefault();
      showOnly(`${title.toLowerCase()} since ${mark(runs[since])}`, items);
    } }, text);
    const names = found.slice(0, NAMES).map(([item, words]) => (
      element("div", {}, link(item.name, [item]), element("span", { className: "soft" }, words))
    ));
    const all = found.length > NAMES ? link(`Show all ${grouped(found.length)}`, found.map(([item]) => item)) : "";
    const { commit } = runs[since];
    return element("li", {},
      element("span", { className: `badge ${look}` }, title),
      element("div", { className: "grow" },
        element("div", { className: "command" },
          element("span", {}, `${counted(found.length, "case")}, since ${describe(runs[since], false)}`),
          ...(commit ? [element("code", {}, commit), element("button", { type: "button" }, "Copy")] : [])),
        ...names, all));
  }

  const parts = KINDS.flatMap(([title, look, changesOf]) => {
    const byRun = new Map();
    for (const item of cases) {
      for (const [since, words] of changesOf(item)) {
        if (!byRun.has(since)) byRun.set(since, []);
        byRun.get(since).push([item, words]);
      }
    }
    const lines = [...byRun].sort(([a], [b]) => b - a).map(([since, found]) => line(title, look, since, found));
    const earlier = element("details", {},
      element("summary", {}, `${title}: ${counted(lines.length - LINES, "earlier run")}`),
      element("ul", { className: "rows" }, ...lines.slice(LINES)));
    return lines.length > LINES ? [...lines.slice(0, LINES), element("li", {}, earlier)] : lines;
  });
  const nothing = element("li", { className: "soft" }, "No case is newly failing, newly flaky or slower, and no metric has changed.");
  $("#changes ul").append(...(parts.length ? parts : [nothing]));
})();
