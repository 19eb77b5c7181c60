// What the parts of report.html share.

const { cases: caseRows, groups, general: data } = JSON.parse($("#data").textContent);
$("#data").remove();

function size(bytes) {
  const mib = bytes / 2 ** 20;
  return mib < 1000 ? `${Math.round(mib)} MiB` : `${(mib / 1024).toFixed(1)} GiB`;
}

const outcomeWords = new Map(data.outcomes);

// A row is made in page_data.py. That of a quiet pass holds its one run in place of a list.
class Case {
  constructor(row, index) {
    [this.row, this.index, this.name, this.planned] = [row, index, row[0], row[2]];
    const isQuiet = typeof row[3] !== "string";
    [this.outcome, this.why] = isQuiet ? ["passed", ""] : [row[3], row[4]];
    this.extras = isQuiet ? Case.NO_EXTRAS : row[6];
    if (isQuiet) {
      [this.card, this.peak, this.devicePeak] = [row[5], row[7] || null, row[8] || null];
      this.total = this.run = row[4] - row[3];
      return;
    }
    const stages = this.stages.filter(({ attempt }) => attempt === this.extras.attempt);
    for (const { stage, start, end } of stages) this[stage] = end - start;
    this.total = stages.length ? stages.reduce((sum, { start, end }) => sum + end - start, 0) : null;
    this.card = stages.find(({ card }) => card !== null)?.card;
    this.peak = Math.max(0, ...stages.map(({ peak }) => peak)) || null;
    this.devicePeak = Math.max(0, ...stages.map(({ devicePeak }) => devicePeak)) || null;
  }

  static NO_EXTRAS = { attempt: 1 };

  get stages() {
    const rows = this.extras === Case.NO_EXTRAS ? [[...this.row.slice(3), 1, 1, "", ""]] : this.row[5];
    return rows.map(([start, end, card, slot, peak, devicePeak, stage, attempt, detail, log]) => (
      { stage: data.stages[stage], attempt, card, slot, start, end, detail, peak, devicePeak, log }
    ));
  }

  get group() { return groups[this.row[1]]; }
  get cards() { return this.group.cards; }
  get path() { return this.group.path || this.name; }
  get isFailure() { return data.failing.includes(this.outcome); }
}

const cases = caseRows.map((row, index) => new Case(row, index));

// Web servers offer a log as a download, so it is fetched and shown here. A page that was opened
// as a file may fetch nothing, and there the browser shows the log itself.
if (location.protocol.startsWith("http")) {
  const [link, text] = [element("a", {}), element("pre", { tabIndex: 0, autofocus: true })];
  const close = element("button", { type: "button", onclick: () => viewer.close() }, "Close");
  const viewer = element("dialog", { ariaLabel: "Log" }, element("p", {}, link, close), text);
  document.body.append(viewer);

  const asShown = (log) => log.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "").split("\n")
    .map((line) => line.trimEnd().split("\r").pop()).join("\n");

  async function showLog() {
    const href = history.state?.log;
    if (!href) return viewer.close();
    Object.assign(link, { href, textContent: decodeURIComponent(href.slice(2)) });
    text.textContent = "Loading…";
    viewer.showModal();
    const log = await fetch(href)
      .then((reply) => (reply.ok ? reply.text() : Promise.reject(`the server answered ${reply.status}`)))
      .then(asShown, (error) => `This log could not be read: ${error}.`);
    if (history.state?.log === href) text.textContent = log;
  }

  onClick("a.log", (anchor, event) => {
    event.preventDefault();
    history.pushState({ log: anchor.getAttribute("href") }, "");
    showLog();
  });
  viewer.onclose = () => history.state?.log && history.back();
  addEventListener("popstate", showLog);
  showLog();
}
