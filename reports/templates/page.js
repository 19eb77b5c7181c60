// What the page's parts share. Users' text enters the page only as text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);
const $$ = (selector) => [...document.querySelectorAll(selector)];

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function duration(seconds) {
  if (seconds < 0.9995) return seconds ? `${Math.round(seconds * 1000)} ms` : "0 s";
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const long = Math.round(seconds) >= 3600;
  const total = Math.round(long ? seconds / 60 : seconds);
  const [unit, smaller] = long ? ["h", "min"] : ["min", "s"];
  return `${Math.floor(total / 60)} ${unit}` + (total % 60 ? ` ${total % 60} ${smaller}` : "");
}

function size(bytes) {
  const mib = bytes / 2 ** 20;
  return mib < 1000 ? `${Math.round(mib)} MiB` : `${(mib / 1024).toFixed(1)} GiB`;
}

const outcomeWords = new Map(data.outcomes);
const cases = data.cases.map(([name, outcome, why, planned, rows], index) => {
  const stages = rows.map(([stage, attempt, card, start, end, detail, peak, log]) => (
    { stage: data.stages[stage], attempt, card, start, end, detail, peak, log }
  ));
  return { index, name, outcome, why, planned, stages };
});

for (const button of $$("[data-copy]")) {
  button.addEventListener("click", async () => {
    const code = button.previousElementSibling;
    getSelection().selectAllChildren(code);
    // A page served over plain HTTP has no clipboard; the selection is then left for Ctrl-C.
    if (!navigator.clipboard) return;
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  });
}
