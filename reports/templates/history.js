const { outcomes, runs, courses, cases: caseRows } = JSON.parse($("#data").textContent);
const cases = caseRows.map(([name, course, ms, metrics, trends]) => ({
  name, course: courses[course], ms, metrics,
  trends: trends.map(([metric, since, before, now]) => ({ metric, since, before, now })),
}));
const PAGE = 100;
const LOOKS = { passed: "passed", leaky: "passed", flaky: "flaky", failed: "failed", timed_out: "failed", xpassed: "failed" };

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const short = (commit) => commit.slice(0, 10);
const percent = (share) => `${Math.round(100 * share)}%`;
const number = (value) => String(Number(value.toPrecision(4)));
const when = (run) => new Date(1000 * run.at_epoch_s).toLocaleString("sv").slice(0, 16);
const outcomeOf = (course, index) => outcomes[course.outcomes[index]];
const mark = (run) => (run.commit ? short(run.commit) : when(run));

function describe(run, withCommit = true) {
  const kind = run.kind !== "full" && `${run.kind} run`;
  const facts = [when(run), withCommit && run.commit && short(run.commit), run.dirty && "dirty tree", kind];
  return facts.filter(Boolean).join(", ");
}

// The keyboard's way to what the plots and the strips show under the mouse.
function runPicker(wordsOf) {
  const options = runs.map((run, index) => element("option", { value: index }, `${describe(run)}: ${wordsOf(run, index)}`));
  const [select, commit] = [element("select", {}, ...options.reverse()), element("div", {})];
  select.onchange = () => {
    const run = runs[select.value];
    commit.replaceChildren(run?.commit ? copyable("Commit", run.commit) : "");
  };
  select.onchange();
  return element("div", { className: "picker" }, element("label", {}, "Run ", select), commit);
}

// `values` belong to the latest runs, one each. Null is a run without one.
function plot(title, values, format, ceiling = 0) {
  const own = runs.slice(runs.length - values.length);
  const points = values.flatMap((value, at) => (value === null ? [] : [{ value, at }]));
  if (!points.length) return "";
  const known = points.map((point) => point.value);
  const low = Math.min(0, ...known);
  const high = Math.max(ceiling, ...known) || (low ? 0 : 1);
  const x = (at) => 60 + 330 * (values.length > 1 ? at / (values.length - 1) : 0.5);
  const y = (value) => 120 - (105 * (value - low)) / (high - low);
  const levels = [low, (low + high) / 2, high].flatMap((level) => [
    shape("line", { x1: 60, x2: 390, y1: y(level), y2: y(level) }),
    shape("text", { x: 54, y: y(level) + 4, "text-anchor": "end" }, format(level)),
  ]);
  const dots = points.map(({ value, at }) =>
    shape("circle", { cx: x(at), cy: y(value), r: points.length > 60 ? 1 : 2.5 },
      shape("title", {}, `${format(value)}: ${describe(own[at])}`)));
  return element("figure", { className: "panel" },
    element("figcaption", {}, title, element("span", { className: "soft" }, ` · last ${format(known.at(-1))}`)),
    shape("svg", { class: "chart", viewBox: "0 0 400 142", role: "img", "aria-label": title },
      ...levels,
      shape("polyline", { points: points.map(({ value, at }) => `${x(at)},${y(value)}`).join(" ") }),
      ...dots,
      shape("text", { x: 60, y: 138 }, when(own[0])),
      shape("text", { x: 390, y: 138, "text-anchor": "end" }, when(own.at(-1)))));
}

function strip(item) {
  const cell = Math.max(3, Math.floor(1200 / runs.length));
  const gap = cell < 10 ? 0 : 2;
  const canvas = element("canvas", { width: cell * runs.length, height: 16, ariaHidden: "true" });
  const pen = canvas.getContext("2d");
  runs.forEach((_, index) => {
    const outcome = outcomeOf(item.course, index);
    if (!outcome) return;
    const look = LOOKS[outcome] ?? "skipped";
    const height = look === "failed" || look === "flaky" ? 16 : 10; // not by colour alone
    pen.fillStyle = colourOf(look);
    pen.fillRect(index * cell, 8 - height / 2, cell - gap, height);
  });
  canvas.onmousemove = ({ offsetX }) => {
    const index = Math.min(runs.length - 1, Math.floor((runs.length * offsetX) / canvas.clientWidth));
    canvas.title = `${outcomeOf(item.course, index) ?? "not selected"}: ${describe(runs[index])}`;
  };
  return canvas;
}

function now({ course, trends }) {
  const since = (index) => (index === null ? "" : ` since ${mark(runs[index])}`);
  const words = (className, text) => element("div", { className }, text);
  const rate = `in ${Math.max(1, Math.round(100 * course.flaky_rate))}% of runs`;
  const isFlaky = course.flaky_rate && course.now !== "removed";
  const state = course.now === "xfailed" ? "failing as expected" : course.now;
  return element("span", {},
    isFlaky && state === "passing" ? "" : words(state === "failing" ? "red" : "soft", state + since(course.failing_since)),
    isFlaky ? words("amber", `flaky${since(course.flaky_since)}, ${rate}`) : "",
    ...trends.slice(0, 3).map((trend) => words("amber", `${trendWords(trend)}${since(trend.since)}`)));
}

const trendWords = ({ metric, before, now }) => (metric === null ? "slower" : `${metric} ${now > before ? "up" : "down"}`);

function details(item) {
  const { course } = item;
  const failed = runs.filter((_, index) => LOOKS[outcomeOf(course, index)] === "failed");
  const ends = { "Failing since": course.failing_since, "Last good": course.now === "failing" ? course.last_good : null, "Flaky since": course.flaky_since };
  const commits = Object.entries(ends).filter(([, index]) => runs[index]?.commit);
  const failures = failed.length ? `It failed in ${counted(failed.length, "run")}, last on ${describe(failed.at(-1))}.`
    : "It failed in none of these runs.";
  const seconds = item.ms.map((ms) => (ms ? ms / 1000 : null));
  return [
    element("p", {}, failures),
    ...commits.map(([label, index]) => copyable(label, runs[index].commit)),
    runPicker((_, index) => outcomeOf(course, index) ?? "not selected"),
    element("div", { className: "plots" },
      plot("Duration", seconds, duration),
      ...item.metrics.map(([name, values]) => plot(name, values, number))),
  ];
}

function row(item) {
  const summary = element("summary", { className: "line" }, element("span", {}, item.name), strip(item), now(item));
  const node = element("details", {}, summary);
  node.addEventListener("toggle", () => node.append(...details(item)), { once: true });
  return node;
}

let chosen = null;

function showOnly(label, items) {
  const remove = element("button", { type: "button", ariaLabel: `Remove the filter: ${label}` }, `${label} ✕`);
  remove.onclick = () => {
    chosen = null;
    remove.remove();
    show(PAGE);
    $("#search").focus();
  };
  [chosen, $("#search").value, $("#troubled").checked] = [items, "", false];
  $("#filters").replaceChildren(remove);
  show(PAGE);
  $("#list details").open = items.length === 1;
  $("#list summary").focus();
}

function show(count) {
  const term = $("#search").value.trim().toLowerCase();
  const matching = (chosen ?? cases).filter((item) =>
    (!term || item.name.toLowerCase().includes(term)) && (!$("#troubled").checked || trouble(item) > 0));
  const list = $("#list");
  if (count === PAGE) list.replaceChildren();
  list.append(...matching.slice(list.children.length, count).map(row));
  $("#shown").textContent = `${list.children.length} of ${counted(matching.length, "case")}`;
  $("#more").hidden = count >= matching.length;
  $("#more").onclick = () => {
    show(count + PAGE);
    list.children[count].firstChild.focus();
  };
}

function trouble({ course, trends }) {
  if (course.now === "removed") return -1;
  if (course.now === "failing") return 4 + (course.failing_since ?? 0);
  return course.flaky_rate ? 2 + course.flaky_rate : +(trends.length > 0 || course.now === "blocked");
}

const colourOf = (look) => getComputedStyle($(`i.${look}`)).backgroundColor;

cases.sort((a, b) => trouble(b) - trouble(a));
for (const course of courses) course.cases = 0;
for (const { course } of cases) course.cases += 1;
const total = (isCounted) => courses.reduce((sum, course) => sum + (isCounted(course) ? course.cases : 0), 0);
const failing = grouped(total((course) => course.now === "failing"));
const flaky = grouped(total((course) => course.flaky_rate && course.now !== "removed"));
$("#totals").textContent =
  `${counted(runs.length, "run")} of ${counted(cases.length, "case")}: ${failing} failing, ${flaky} flaky.`;
if (runs.length) [$("#first").textContent, $("#last").textContent] = [when(runs[0]), when(runs.at(-1))];

// A partial run is not comparable with a full one, so it is plotted only if there is no other.
const anyFull = runs.some((run) => run.kind === "full");
const ofRuns = (figure) => runs.map((run, index) => (anyFull && run.kind !== "full" ? null : figure(run, index)));
const failures = (_, index) => total((course) => LOOKS[outcomeOf(course, index)] === "failed");
$("#suite").append(runPicker((run, index) => `${grouped(failures(run, index))} failed${run.wall_s ? `, ${duration(run.wall_s)}` : ""}`));
$("#suite .plots").append(
  plot("Duration of the run", ofRuns((run) => run.wall_s), duration),
  plot("Card use", ofRuns((run) => run.card_use), percent, 1),
  plot("Failed cases", ofRuns(failures), number, 2));
$("#search").oninput = $("#troubled").onchange = () => show(PAGE);
show(PAGE);
