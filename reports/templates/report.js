// What the parts of report.html share.

const { general: data, cases: caseRows } = JSON.parse(document.getElementById("data").textContent);
function size(bytes) {
  const mib = bytes / 2 ** 20;
  return mib < 1000 ? `${Math.round(mib)} MiB` : `${(mib / 1024).toFixed(1)} GiB`;
}

const outcomeWords = new Map(data.outcomes);
const cases = caseRows.map(([name, outcome, why, planned, cards, selection, rows, extras], index) => {
  const stages = rows.map(([stage, attempt, card, start, end, detail, peak, log]) => (
    { stage: data.stages[stage], attempt, card, start, end, detail, peak, log }
  ));
  return { index, name, outcome, why, planned, cards, selection, stages, ...extras };
});

function onClick(selector, act) {
  document.addEventListener("click", (event) => {
    const node = event.target.closest(selector);
    if (node && !event.ctrlKey && !event.metaKey && !event.shiftKey) act(node, event);
  });
}

onClick(".command button", async (button) => {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  // A page served over plain HTTP has no clipboard; the selection is then left for Ctrl-C.
  if (!navigator.clipboard) return;
  await navigator.clipboard.writeText(code.textContent);
  button.textContent = "Copied";
});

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
