// What the pages share. Users' text enters a page only as text nodes.

const $ = (selector) => document.querySelector(selector);
const $$ = (selector) => [...document.querySelectorAll(selector)];

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const grouped = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${grouped(number)} ${noun}${number === 1 ? "" : "s"}`;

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

const copyable = (label, text) => element("p", { className: "command" },
  element("span", { className: "soft" }, label),
  element("code", {}, text),
  element("button", { type: "button" }, "Copy"));

function duration(seconds) {
  if (seconds < 0.9995) return seconds ? `${Math.round(seconds * 1000)} ms` : "0 s";
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const long = Math.round(seconds) >= 3600;
  const total = Math.round(long ? seconds / 60 : seconds);
  const [unit, smaller] = long ? ["h", "min"] : ["min", "s"];
  return `${Math.floor(total / 60)} ${unit}` + (total % 60 ? ` ${total % 60} ${smaller}` : "");
}
