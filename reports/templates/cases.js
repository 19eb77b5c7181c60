// The table of cases. All are searched and sorted, but only a page of them is in the document.

const table = (() => {
  const PAGE = 50;
  const urgency = [...outcomeWords.keys()];
  const collator = new Intl.Collator("en", { numeric: true });

  for (const item of cases) {
    const last = item.stages.filter(({ attempt }) => attempt === item.stages.at(-1).attempt);
    item.took = Object.fromEntries(last.map(({ stage, start, end }) => [stage, end - start]));
    item.total = last.length ? Object.values(item.took).reduce((sum, own) => sum + own) : null;
    item.card = last.find(({ card }) => card !== null)?.card;
    item.peak = Math.max(0, ...last.map(({ peak }) => peak)) || null;
    item.words = `${item.name} ${item.why}`.toLowerCase();
  }

  const badge = ({ outcome }) => element("span", { className: `badge ${outcome}` }, outcomeWords.get(outcome));
  const named = ({ name, why }) => element("span", { title: name }, name, element("small", {}, why));
  const figure = (title, value, show = duration) => (
    { title, value, className: "figure", cell: (item) => show(value(item)) }
  );
  const columns = [
    { title: "Result", value: (item) => urgency.indexOf(item.outcome), cell: badge, className: "" },
    { title: "Case", value: (item) => item.name, cell: named, className: "name" },
    { title: "Card", value: (item) => item.card, cell: (item) => item.card, className: "" },
    figure("Build", (item) => item.took.build),
    figure("Run", (item) => item.took.run),
    figure("Verify", (item) => item.took.verify),
    figure("Total", (item) => item.total),
    figure("Planned", (item) => item.planned),
    figure("Memory", (item) => item.peak, size),
  ].filter((column) => cases.some((item) => column.value(item) != null));

  const state = { column: columns[0], direction: 1, outcome: "", only: null, limit: PAGE };
  const opened = new Set();
  let sorted = cases;

  function sort() {
    const { column: { value }, direction } = state;
    sorted = [...cases].sort((first, second) => {
      const [a, b] = [value(first), value(second)];
      if (a == null || b == null) return (a == null) - (b == null); // Blanks go last either way.
      return direction * (typeof a === "string" ? collator.compare(a, b) : a - b);
    });
  }

  function detail(item) {
    const rows = item.stages.map((own) => element("tr", {}, ...[
      `attempt ${own.attempt}`,
      own.card === null ? own.stage : `${own.stage} on card ${own.card}`,
      `at ${duration(own.start)}`,
      `took ${duration(own.end - own.start)}`,
      own.detail || "passed",
      element("a", { href: own.log }, "log"),
    ].map((cell) => element("td", {}, cell))));
    const locate = element("button", { type: "button", onclick: () => timeline.locate(item) }, "Show in the timeline");
    const content = [element("p", {}, item.why ? `${item.name}: ${item.why}` : item.name)];
    if (rows.length) content.push(element("table", {}, ...rows), timeline ? locate : "");
    return element("tr", { className: "detail" }, element("td", { colSpan: columns.length }, ...content));
  }

  function row(item) {
    const cells = columns.map(({ value, cell, className }) => (
      element("td", { className }, value(item) == null ? "" : cell(item))
    ));
    const node = element("tr", { className: "row", tabIndex: 0, ariaExpanded: opened.has(item) }, ...cells);
    node.onclick = () => {
      if (opened.delete(item)) node.nextSibling.remove();
      else if (opened.add(item)) node.after(detail(item));
      node.ariaExpanded = opened.has(item);
    };
    node.onkeydown = (event) => event.key === "Enter" && node.click();
    return opened.has(item) ? [node, detail(item)] : [node];
  }

  function render() {
    const terms = $("#search").value.toLowerCase().split(/\s+/);
    const matches = state.only ? [state.only] : sorted.filter((item) => (
      (!state.outcome || item.outcome === state.outcome) && terms.every((term) => item.words.includes(term))
    ));
    const shown = matches.slice(0, state.limit);
    $("#cases tbody").replaceChildren(...shown.flatMap(row));
    $("#shown").textContent = matches.length
      ? `${shown.length.toLocaleString("en")} of ${matches.length.toLocaleString("en")} shown.`
      : "No case matches.";
    $("#more").hidden = shown.length === matches.length;
    for (const column of columns) {
      const order = state.direction > 0 ? "ascending" : "descending";
      column.header.ariaSort = column === state.column ? order : null;
    }
    for (const button of $$("button[data-outcome]")) {
      button.ariaPressed = button.dataset.outcome === state.outcome;
    }
  }

  function update(changes) {
    Object.assign(state, { only: null, limit: PAGE }, changes);
    if (changes.column) sort();
    render();
  }

  function reveal(item) {
    $("#search").value = item.name;
    opened.add(item);
    update({ outcome: "", only: item });
    $("#cases").scrollIntoView();
  }

  for (const column of columns) {
    const first = column.className === "figure" ? -1 : 1;
    const onclick = () => update({ column, direction: column === state.column ? -state.direction : first });
    const className = column.className === "figure" ? "figure" : "";
    column.header = element("th", { className }, element("button", { type: "button", onclick }, column.title));
    $("#cases thead tr").append(column.header);
  }
  $("#search").oninput = () => update({});
  $("#more").onclick = () => update({ limit: state.limit + 4 * PAGE });
  document.addEventListener("click", ({ target }) => {
    const chosen = target.closest("[data-outcome], [data-case]");
    if (!chosen) return;
    if ("case" in chosen.dataset) return reveal(cases.find(({ name }) => name === chosen.dataset.case));
    if (chosen.tagName === "A" || state.only) $("#search").value = "";
    update({ outcome: chosen.dataset.outcome });
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === $("#search")) return;
    event.preventDefault();
    $("#search").focus();
  });
  update({ column: columns[0] });
  return { reveal };
})();
