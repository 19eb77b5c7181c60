// Times and failures by folder, file and function. A level is drawn when it is opened.

(() => {
  const PAGE = 50;
  const branch = (name, path) => ({ name, path, children: new Map(), cases: 0, failed: 0, seconds: 0 });
  const root = branch("", "");
  const leaves = new Map();
  for (const item of cases) {
    if (!leaves.has(item.path)) leaves.set(item.path, branch("", item.path));
    add(leaves.get(item.path), { cases: 1, failed: +item.isFailure, seconds: item.total ?? 0 });
  }
  for (const leaf of leaves.values()) {
    let node = add(root, leaf);
    for (const name of leaf.path.split(/\/|(?=::)/)) {
      const path = node === root || name.startsWith("::") ? node.path + name : `${node.path}/${name}`;
      if (!node.children.has(name)) node.children.set(name, branch(name, path));
      node = add(node.children.get(name), leaf);
    }
  }
  // A flat list of cases is what the table already shows.
  if (root.children.size === cases.length) {
    for (const node of $$("#tree, nav a[href='#tree']")) node.remove();
    return;
  }

  function add(node, { cases, failed, seconds }) {
    node.cases += cases;
    node.failed += failed;
    node.seconds += seconds;
    return node;
  }

  const ORDERS = {
    failures: (a, b) => b.failed - a.failed || b.seconds - a.seconds,
    time: (a, b) => b.seconds - a.seconds,
  };
  let order = root.failed ? "failures" : "time";

  function line(node, depth, tag) {
    const link = (count, outcome, className) => {
      const anchor = element("a", { href: "#cases", className }, grouped(count));
      anchor.ariaLabel = `Show the ${counted(count, outcome ? "failure" : "case")} of ${node.path}`;
      Object.assign(anchor.dataset, { under: node.path, outcome });
      return anchor;
    };
    const share = element("i", { style: `width: ${(100 * node.seconds) / (root.seconds || 1)}%` });
    return element(tag, { className: "branch", style: `--depth: ${depth}` },
      element("span", { className: "name" }, node.name.replace(/^::/, "")),
      element("span", { className: "figure" }, node.failed ? link(node.failed, "failures", "red") : ""),
      element("span", { className: "figure" }, link(node.cases, "", "")),
      element("span", { className: "figure" }, duration(node.seconds)),
      element("span", { className: "stack minor" }, share));
  }

  function drawn(node, depth, isOnlyChild) {
    if (!node.children.size) return line(node, depth, "div");
    const details = element("details", {}, line(node, depth, "summary"));
    const fill = () => details.children.length === 1 && fillLevel(details, node, depth + 1);
    details.ontoggle = fill;
    details.open = isOnlyChild;
    if (isOnlyChild) fill();
    return details;
  }

  function fillLevel(parent, node, depth, from = 0) {
    const children = [...node.children.values()].sort(ORDERS[order]);
    const shown = children.slice(from, from + PAGE).map((child) => drawn(child, depth, children.length === 1));
    parent.append(...shown);
    if (from) shown[0].querySelector("summary, a").focus();
    if (children.length <= from + PAGE) return;
    const more = element("button", { type: "button" }, `Show more of ${grouped(children.length)}`);
    const row = element("p", { className: "branch", style: `--depth: ${depth}` }, element("span", { className: "name" }, more));
    more.onclick = () => {
      row.remove();
      fillLevel(parent, node, depth, from + PAGE);
    };
    parent.append(row);
  }

  function render() {
    $("#branches").replaceChildren();
    fillLevel($("#branches"), root, 0);
    for (const button of $$("[data-order]")) button.ariaPressed = button.dataset.order === order;
  }

  onClick("[data-order]", ({ dataset }) => {
    order = dataset.order;
    render();
  });
  render();
})();
