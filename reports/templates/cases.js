// The table of cases. All are searched and sorted, but only a page of them is in the document.

const table = (() => {
  const PAGE = 50;
  const urgency = [...outcomeWords.keys()];
  const collator = new Intl.Collator("en", { numeric: true });
  const byName = (name) => (name ? cases.find((item) => item.name === name) : undefined);

  function wordsOf({ name, why, outcome, group, extras: { error, excerpt, tests = [] } }) {
    const messages = tests.map(([test, , message]) => `${test} ${message}`);
    const words = [name, why, outcome, outcomeWords.get(outcome), group.tags, error, excerpt, ...messages];
    return words.join(" ").toLowerCase();
  }

  const badge = ({ outcome }) => element("span", { className: `badge ${outcome}` }, outcomeWords.get(outcome));
  const named = ({ name, why, extras: { error } }) => (
    element("span", { title: name }, name, element("small", {}, error?.slice(0, 140) ?? why))
  );
  const figure = (title, value, show = duration) => (
    { title, value, className: title === "Total" ? "figure" : "figure minor", cell: (item) => show(value(item)) }
  );
  const columns = [
    { title: "Result", value: (item) => urgency.indexOf(item.outcome), cell: badge, className: "" },
    { title: "Case", value: (item) => item.name, cell: named, className: "name" },
    { title: "Card", value: (item) => item.card, cell: (item) => item.card, className: "minor" },
    figure("Build", (item) => item.build),
    figure("Run", (item) => item.run),
    figure("Verify", (item) => item.verify),
    figure("Total", (item) => item.total),
    figure("Planned", (item) => item.planned),
    figure("Memory", (item) => item.peak, size),
    figure("Card memory", (item) => item.devicePeak, size),
  ].filter((column) => cases.some((item) => column.value(item) != null));

  // The state is kept in the URL, so that Back and a link that was passed on both bring it back.
  const NO_FILTER = { q: "", outcome: "", problem: "", under: "", case: "" };
  const DEFAULTS = { ...NO_FILTER, sort: "Result", open: "", rows: `${PAGE}` };
  const query = new URLSearchParams(location.search);
  const state = Object.fromEntries(Object.entries(DEFAULTS).map(([key, value]) => [key, query.get(key) ?? value]));
  const opened = new Set(state.open ? state.open.split(".").map(Number) : []);
  if (byName(state.case)) opened.add(byName(state.case).index);
  let sorted = [];

  function save() {
    const url = new URL(location);
    for (const [key, value] of Object.entries({ ...state, open: [...opened].join(".") })) {
      if (value === DEFAULTS[key]) url.searchParams.delete(key);
      else url.searchParams.set(key, value);
    }
    history.replaceState(history.state, "", url);
  }

  // "Run" sorts by that column upwards, and "-Run" downwards.
  function sort() {
    const direction = state.sort.startsWith("-") ? -1 : 1;
    const chosen = columns.find(({ title }) => title === state.sort.replace("-", "")) ?? columns[0];
    const values = cases.map(chosen.value);
    sorted = [...cases].sort((first, second) => {
      const a = values[first.index];
      const b = values[second.index];
      if (a == null || b == null) return (a == null) - (b == null); // Blanks go last either way.
      return a === b ? 0 : direction * (typeof a === "string" ? collator.compare(a, b) : a - b);
    });
    for (const { header } of columns) {
      header.ariaSort = header === chosen.header ? (direction > 0 ? "ascending" : "descending") : null;
    }
  }

  const isUnder = (path, top) => path.startsWith(top) && /^($|\/|::)/.test(path.slice(top.length));

  function matches() {
    const wanted = state.q.trim().toLowerCase();
    const terms = wanted.split(/\s+/);
    const problem = data.problems[state.problem] && new Set(data.problems[state.problem]);
    const found = sorted.filter((item) => (
      (!state.case || item.name === state.case)
      && (!state.outcome || item.outcome === state.outcome || (state.outcome === "failures" && item.isFailure))
      && (!problem || problem.has(item.index))
      && (!state.under || isUnder(item.path, state.under))
      && (!wanted || terms.every((term) => (item.words ??= wordsOf(item)).includes(term)))
    ));
    const isExact = ({ name }) => name.length === wanted.length && name.toLowerCase() === wanted;
    return wanted ? found.filter(isExact).concat(found.filter((item) => !isExact(item))) : found;
  }

  function chips() {
    const labels = {
      q: `with “${state.q.trim()}”`,
      outcome: outcomeWords.get(state.outcome) ?? state.outcome,
      problem: `problem ${+state.problem + 1}`,
      under: `in ${state.under}`,
      case: state.case,
    };
    const remove = (key) => {
      update({ [key]: "" });
      ($("#filters button") ?? $("#search")).focus();
    };
    return Object.entries(labels).filter(([key]) => state[key]).map(([key, label]) => (
      element("button", { type: "button", ariaLabel: `Remove the filter: ${label}`, onclick: () => remove(key) }, `${label} ✕`)
    ));
  }

  const fact = (label, ...content) => element("p", {}, element("span", { className: "soft" }, `${label}: `), ...content);
  const grid = (rows) => element("table", {}, ...rows.map((cells) => (
    element("tr", {}, ...cells.map((cell) => element("td", {}, cell)))
  )));

  function caseLink({ name }) {
    const link = element("a", { href: "#cases" }, name);
    link.dataset.case = name;
    return link;
  }

  function innerTests(tests) {
    const OUTCOMES = { FAIL: "failed", SKIP: "skipped", PASS: "passed" };
    const groups = Object.entries(OUTCOMES).map(([status, outcome]) => (
      [outcome, tests.filter((test) => test[1] === status)]
    )).filter(([, own]) => own.length);
    const rows = groups.flatMap(([outcome, own]) => (
      own.slice(0, 10 * PAGE).map(([name, , message]) => [badge({ outcome }), name, message])
    ));
    const rest = rows.length < tests.length ? ". report.json lists them all." : "";
    return [
      fact("Tests", groups.map(([outcome, own]) => `${own.length} ${outcome}`).join(", "), rest),
      element("div", { className: "scroll tall" }, grid(rows)),
    ];
  }

  function repeatCommand({ name, extras: { selection, repeat: [before, after] = data.repeat } }) {
    const quoted = /^[\w@%+=:,./-]+$/.test(name) ? name : `'${name.replaceAll("'", `'"'"'`)}'`;
    return before && copyable("Repeat", `${before} ${selection ?? `--exact-filter ${quoted}`} ${after}`.trimEnd());
  }

  function detail(item) {
    const { extras, group } = item;
    const stages = item.stages.map((own) => [
      `attempt ${own.attempt}`,
      own.card === null ? own.stage : `${own.stage} on card${item.cards > 1 ? "s" : ""} ${own.card}`,
      `at ${duration(own.start)}`,
      `took ${duration(own.end - own.start)}`,
      own.detail || "passed",
      own.log ? element("a", { href: own.log, className: "log" }, "log") : "no output",
    ]);
    const locate = element("button", { type: "button", onclick: () => timeline.locate(item) }, "Show in the timeline");
    const content = [
      element("p", {}, item.why ? `${item.name}: ${item.why}` : item.name),
      "cause" in extras && fact("Blocked by", caseLink(cases[extras.cause]), ` (${cases[extras.cause].why})`),
      extras.error && fact("Error", extras.error),
      extras.history && fact("History", extras.history),
      group.chosen && fact("Chosen because", group.chosen),
      group.tags && fact("Tags", group.tags),
      item.cards > 0 && item.cards < 1 && fact("Share of a card", `${item.cards}`),
      extras.metrics && fact("Metrics", extras.metrics),
      stages.length && grid(stages),
      ...(extras.tests ? innerTests(extras.tests) : []),
      extras.excerpt && element("pre", { tabIndex: 0 }, extras.excerpt),
      repeatCommand(item),
      stages.length && data.timelines.actual && locate,
    ];
    return element("tr", { className: "detail" }, element("td", { colSpan: columns.length }, ...content.filter(Boolean)));
  }

  function row(item) {
    const cells = columns.map(({ value, cell, className }) => (
      element("td", { className }, value(item) == null ? "" : cell(item))
    ));
    const node = element("tr", { className: "row", tabIndex: 0, ariaExpanded: opened.has(item.index) }, ...cells);
    node.onclick = () => {
      if (opened.delete(item.index)) node.nextSibling.remove();
      else if (opened.add(item.index)) node.after(detail(item));
      node.ariaExpanded = opened.has(item.index);
      save();
    };
    node.onkeydown = (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      node.click();
    };
    return opened.has(item.index) ? [node, detail(item)] : [node];
  }

  function render() {
    const found = matches();
    const shown = found.slice(0, Math.max(PAGE, +state.rows || 0));
    $("#cases tbody").replaceChildren(...shown.flatMap(row));
    $("#filters").replaceChildren(...chips());
    const none = $("#filters button") ? "No case matches the filters above." : "There are no cases.";
    $("#shown").textContent = found.length ? `${grouped(shown.length)} of ${grouped(found.length)} shown.` : none;
    $("#more").hidden = shown.length === found.length;
    $("#search").value = state.q;
    for (const button of $$("button[data-outcome]")) {
      button.ariaPressed = button.dataset.outcome === state.outcome;
    }
  }

  function update(changes) {
    Object.assign(state, { rows: DEFAULTS.rows }, changes);
    if (changes.sort) sort();
    render();
    save();
  }

  function jumpTo(changes) {
    update({ ...NO_FILTER, ...changes });
    $("#cases").scrollIntoView();
    $("tr.row")?.focus({ preventScroll: true });
  }

  function reveal(item) {
    opened.add(item.index);
    jumpTo({ case: item.name });
  }

  for (const column of columns) {
    const { title, className } = column;
    const [first, second] = className.startsWith("figure") ? [`-${title}`, title] : [title, `-${title}`];
    const onclick = () => update({ sort: state.sort === first ? second : first });
    column.header = element("th", { className }, element("button", { type: "button", onclick }, title));
    $("#cases thead tr").append(column.header);
  }
  // Whoever types a search has left the case or the problem that a link showed.
  $("#search").oninput = ({ target }) => update({ q: target.value, case: "", problem: "" });
  $("#more").onclick = () => {
    const shown = $$("tr.row").length;
    update({ rows: `${shown + 4 * PAGE}` });
    $$("tr.row")[shown].focus();
  };
  onClick("button[data-outcome]", ({ dataset }) => update({ outcome: dataset.outcome, case: "" }));
  onClick("a[data-case], a[data-outcome], a[data-problem], a[data-search]", ({ dataset }, event) => {
    event.preventDefault();
    const { search: q = "", outcome = "", problem = "", under = "" } = dataset;
    if ("case" in dataset) reveal(byName(dataset.case));
    else jumpTo({ q, outcome, problem, under });
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === $("#search")) return;
    event.preventDefault();
    $("#search").focus();
  });
  // A step back to a link within the page has the URL of that time.
  addEventListener("hashchange", save);
  if (cases.length) sort();
  render();
  return { reveal };
})();
