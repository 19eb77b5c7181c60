// What the pages share. Users' text enters a page only as text nodes.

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
