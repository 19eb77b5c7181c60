// The timeline. It is a canvas, since 5,000 cases make 15,000 bars.

const timeline = $("#timeline") && (() => {
  const [AXIS, RIGHT, POOL_GAP, SHORTEST_S, THIN_FROM] = [24, 58, 12, 0.005, 4];
  const [canvas, tooltip] = [$("canvas"), $("#tooltip")];
  const pen = canvas.getContext("2d");
  const style = getComputedStyle(document.body);
  const font = (px) => `${px}px ${style.fontFamily}`;
  const views = data.timelines;
  const state = { view: null, whole: 0, from: 0, to: 0, critical: false, focus: null, drag: null };
  // The bar that the keys are at, or that a located case is known by. Zooming keeps it in sight.
  let cursor = null;
  let [rows, left, width, colours, pending] = [[], 0, 0, new Map(), false];

  function colour(name) {
    if (!colours.has(name)) colours.set(name, style.getPropertyValue(`--${name}`));
    return colours.get(name);
  }
  const x = (at) => left + ((at - state.from) / (state.to - state.from)) * (width - left - RIGHT);
  const time = (px) => state.from + ((px - left) / (width - left - RIGHT)) * (state.to - state.from);

  const barsOf = ({ strips }) => strips.flatMap(({ bars }) => bars).sort((a, b) => a[0] - b[0]);

  // Many slots of one card are drawn as one block of thin lanes, with the card's memory below.
  function layOut() {
    const { lanes } = views[state.view];
    const count = (isCounted) => lanes.filter(isCounted).length;
    let y = AXIS + 4;
    const placed = (lane, height, gap) => {
      y += height;
      return { strips: [], idle: [], ...lane, y: y - height, height: height - gap };
    };
    rows = lanes.flatMap((lane, index) => {
      const [before, next] = [lanes[index - 1], lanes[index + 1]];
      const block = lanes.filter(({ card }) => card !== null && card === lane.card);
      const isThin = block.length >= THIN_FROM;
      const samples = state.view === "actual" && data.samples[lane.card];
      if (before && (lane.pool !== before.pool || (lane.card !== before.card && (isThin || samples)))) y += POOL_GAP;
      const inPool = count(({ pool }) => pool === lane.pool);
      const few = inPool <= 8;
      const usual = lane.pool === "cards" ? (few ? 26 : 18) : few ? 21 : 13;
      const height = Math.max(usual, Math.min(3 * usual, (few ? 16 : 6) * (lane.strips.length - 1) + 3));
      const own = isThin
        ? placed({ ...lane, block }, Math.max(4, Math.min(17, Math.floor(480 / inPool))), 1)
        : placed(lane, height, height > 13 ? 3 : 2);
      if (!samples || next?.card === lane.card) return [own];
      y += 2;
      return [own, placed({ label: "memory", card: lane.card, samples }, 32, 2)];
    });
    pen.font = font(11.5);
    width = canvas.clientWidth;
    left = Math.min(width / 3, 14 + Math.max(...rows.map(({ label, card, block }) => (
      pen.measureText(block ? `card ${card}  ` : label).width
    ))));
    canvas.style.height = `${y + 4}px`;
    canvas.width = width * devicePixelRatio;
    canvas.height = (y + 4) * devicePixelRatio;
    draw();
  }

  // The marks of a strip never overlap, so those in sight are found by bisection.
  function* between(marks, from, to) {
    let [low, high] = [0, marks.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (marks[middle][1] < from) low = middle + 1;
      else high = middle;
    }
    for (; low < marks.length && marks[low][0] <= to; low++) yield marks[low];
  }

  function tickLabel(at, step) {
    if (at < 60) return `${+at.toFixed(3)} s`;
    if (step >= 60 || (step >= 1 && at < 3600)) return duration(at);
    return `${Math.floor(at / 60)} min ${+(at % 60).toFixed(3)} s`;
  }

  function drawAxis() {
    const least = (state.to - state.from) / Math.max(2, (width - left) / 110);
    const step = data.tickSteps.find((own) => own >= least) ?? least;
    pen.textAlign = "center";
    for (let tick = Math.ceil(state.from / step); tick * step <= state.to; tick++) {
      pen.fillStyle = colour("line");
      pen.fillRect(Math.round(x(tick * step)), AXIS - 4, 1, canvas.clientHeight);
      pen.fillStyle = colour("soft");
      pen.fillText(tickLabel(tick * step, step), x(tick * step), 9);
    }
  }

  function extent([start, end]) {
    const from = x(Math.max(start, state.from));
    return [from, x(Math.min(end, state.to)) - from];
  }

  function drawBar(row, { top, share }, bar) {
    const [y, height] = [row.y + top * row.height, share * row.height - (share < 1 && share * row.height > 3)];
    const [, , look, index, , critical, runs] = bar;
    const [from, span] = extent(bar);
    const chosen = state.focus ? state.focus.index === index : state.critical && critical;
    pen.globalAlpha = (state.focus || state.critical) && !chosen ? 0.18 : 1;
    pen.fillStyle = colour(look);
    if (span < 5) {
      pen.fillRect(from, y, Math.max(span, chosen || look === "failed" ? 1.5 : 0.25), height);
      return;
    }
    pen.beginPath();
    pen.roundRect(from, y, span - 1, height, Math.min(3, height / 4));
    pen.fill();
    if (span < 40 || height < 14) return;
    let { name, cards } = cases[index];
    if (runs > 1) name += ` and ${grouped(runs - 1)} more`;
    if (cards > 1 && row.pool === "cards") name += ` (${cards} cards)`;
    if (pen.measureText(name).width > span - 10) name = name.replace(/^[^[]*(\/|::)(?=.)/, "");
    const fits = Math.floor((name.length * (span - 10)) / pen.measureText(name).width) - 2;
    // The cases of one function differ only in their parameters, which come last.
    const cut = name.endsWith("]") ? `…${name.slice(name.length - fits)}` : `${name.slice(0, Math.max(0, fits))}…`;
    pen.fillStyle = "#fff";
    pen.fillText(fits + 2 < name.length ? cut : name, from + 5, y + height / 2 + 0.5, span - 8);
  }

  function drawLabels(label, figure, y, isMain) {
    Object.assign(pen, { globalAlpha: 1, textAlign: "right", fillStyle: colour(isMain ? "ink" : "soft") });
    pen.fillText(label, left - 10, y + 0.5, left - 10);
    pen.fillText(figure, width - 2, y + 0.5);
    pen.textAlign = "left";
  }

  // The whole height is the card's size. A line shows how much of the time the card worked.
  function drawSamples({ samples, y, height }) {
    pen.font = font(10.5);
    drawLabels("memory", size(samples[0][3]), y + height / 2, false);
    pen.fillStyle = colour("well");
    pen.fillRect(left, y, width - left - RIGHT, height);
    const line = new Path2D();
    let reached = null;
    pen.fillStyle = colour("memory");
    for (const sample of between(samples, state.from, state.to)) {
      const [[from, span], [start, end, used, total, busy]] = [extent(sample), sample];
      const share = Math.min(1, used / (total || 1));
      pen.fillRect(Math.floor(from), y + height * (1 - share), Math.ceil(span + (from % 1)), height * share);
      if (busy === null) continue;
      line[start === reached ? "lineTo" : "moveTo"](from, y + height * (1 - busy));
      line.lineTo(from + span, y + height * (1 - busy));
      reached = end;
    }
    pen.strokeStyle = colour("ink");
    pen.stroke(line);
  }

  function drawRow(row) {
    if (row.samples) return drawSamples(row);
    const middle = row.y + row.height / 2;
    const percent = (lanes) => `${Math.round((100 * lanes.reduce((sum, { busy }) => sum + busy, 0)) / lanes.length)}%`;
    pen.font = font(row.height > 11 || row.block ? 11.5 : 10);
    if (!row.block) drawLabels(row.label, percent([row]), middle, row.pool === "cards");
    else if (row.slot === row.block[0].slot) {
      drawLabels(`card ${row.card}`, percent(row.block), row.y + 6, true);
      if (row.block.length * row.height > 22) drawLabels(`${row.block.length} slots`, "", row.y + 20, false);
    }
    pen.globalAlpha = state.focus || state.critical ? 0.2 : 0.65;
    const thickness = row.height < 10 ? 1 : 3;
    for (const stretch of between(row.idle, state.from, state.to)) {
      const [from, span] = extent(stretch);
      pen.fillStyle = colour(`idle-${stretch[2]}`);
      pen.fillRect(from, middle - thickness / 2, span, thickness);
    }
    for (const strip of row.strips) {
      const bars = [...between(strip.bars, state.from, state.to)];
      for (const bar of bars) if (bar[2] !== "failed") drawBar(row, strip, bar);
      for (const bar of bars) if (bar[2] === "failed") drawBar(row, strip, bar);
    }
  }

  function draw() {
    pending = false;
    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    pen.clearRect(0, 0, width, canvas.clientHeight);
    Object.assign(pen, { font: font(11.5), textBaseline: "middle", globalAlpha: 1 });
    drawAxis();
    rows.forEach(drawRow);
    if (state.drag) {
      Object.assign(pen, { fillStyle: colour("link"), globalAlpha: 0.18 });
      pen.fillRect(state.drag.from, AXIS - 4, state.drag.to - state.drag.from, canvas.clientHeight);
    }
    const zoomed = state.to - state.from < state.whole * 0.9999;
    $("#window").textContent = zoomed
      ? `${duration(state.to - state.from)} from ${duration(state.from)}. Shift-scroll to move.`
      : "Drag or Ctrl-scroll to zoom. Click a bar for its case.";
    $("#critical").ariaPressed = state.critical;
    for (const button of $$("[data-view]")) button.ariaPressed = button.dataset.view === state.view;
  }

  function change(changes) {
    Object.assign(state, changes);
    if (!pending) requestAnimationFrame(draw);
    pending = true;
  }

  function show(from, to) {
    const span = Math.min(state.whole, Math.max(to - from, SHORTEST_S));
    const start = Math.max(0, Math.min(from, state.whole - span));
    change({ from: start, to: start + span });
  }

  const pan = (seconds) => show(state.from + seconds, state.to + seconds);

  function centre() {
    const [start, end] = cursor?.bar ?? [0, Infinity];
    const inSight = start <= state.to && end >= state.from;
    return inSight ? (Math.max(start, state.from) + Math.min(end, state.to)) / 2 : (state.from + state.to) / 2;
  }

  // What is at the pointer stays there. With no pointer, or with a cursor, the centre is kept.
  function zoom(factor, pointer) {
    const span = state.to - state.from;
    const [about, place] = cursor || pointer === undefined ? [centre(), 0.5] : [pointer, (pointer - state.from) / span];
    show(about - place * span * factor, about + (1 - place) * span * factor);
  }

  function switchTo(view) {
    // The scale never shrinks, so that switching between plan and run shows the difference.
    state.whole = Math.max(state.whole, views[view].makespan);
    Object.assign(state, { view, from: 0, to: state.whole });
    cursor = null;
    const { lanes } = views[view];
    const entry = (name, className, words) => (
      element("span", {}, element("i", { className, style: `--colour: var(--${name})` }), words)
    );
    const used = (marksOf) => new Set(lanes.flatMap(marksOf).map((mark) => mark[2]));
    const [looks, causes] = [used(barsOf), used(({ idle }) => idle)];
    $("#legend").replaceChildren(
      ...[...data.stages, "repeated", "interrupted", "failed"].filter((look) => looks.has(look)).map((look) => entry(look, "", look)),
      ...Object.entries(data.causes).filter(([cause]) => causes.has(cause))
        .map(([cause, words]) => entry(`idle-${cause}`, "thin", `idle: ${words}`)),
      ...(view === "actual" && Object.keys(data.samples).length
        ? [entry("memory", "", "card memory in use"), entry("ink", "thin", "share of the time in which the card worked")]
        : []),
    );
    layOut();
  }

  function markAt({ offsetX, offsetY }) {
    const row = rows.find(({ y, height }) => y <= offsetY && offsetY <= y + height + 1);
    if (!row || offsetX < left || offsetX > width - RIGHT) return {};
    const near = (marks, px) => between(marks, time(offsetX - px), time(offsetX + px)).next().value;
    const depth = Math.min(1, (offsetY - row.y) / row.height);
    const strips = row.strips.filter(({ top, share }) => top <= depth && depth <= top + share + 1e-9);
    const barNear = (px) => strips.map(({ bars }) => near(bars, px)).find(Boolean);
    return { row, bar: barNear(0) ?? barNear(1.5), stretch: near(row.idle, 0), sample: near(row.samples ?? [], 0) };
  }

  function barLines(row, [start, end, , index, stage, critical, runs]) {
    const item = cases[index];
    const lines = [
      runs > 1 ? `${item.name} and ${grouped(runs - 1)} more` : item.name,
      `${data.stages[stage]} · ${duration(end - start)} · at ${duration(start)}`,
      row.block && row.label,
    ];
    if (state.view === "actual" && runs === 1) {
      const own = item.stages.find((own) => own.start === start && own.stage === data.stages[stage]);
      lines.push(own.card?.includes(",") && `on cards ${own.card}`, own.detail, own.attempt > 1 && `attempt ${own.attempt}`);
      lines.push(own.peak && `peak ${size(own.peak)}`, own.devicePeak && `${size(own.devicePeak)} of the card's memory`);
    }
    if (row.pool === "cards" && item.cards < 1) lines.push(`${item.cards} of the card`);
    return [...lines, critical && "on the critical path"];
  }

  const idleLines = (row, [start, end, cause]) => (
    [`Idle: ${data.causes[cause]}`, `${row.label} · ${duration(end - start)} · at ${duration(start)}`]
  );
  const sampleLines = (row, [start, , used, total, busy]) => [
    `${size(used)} of ${size(total)} in use`,
    `card ${row.card} · at ${duration(start)}`,
    busy !== null && `It worked ${Math.round(100 * busy)}% of the time.`,
  ];

  function explain({ row, bar, stretch, sample }, { clientX, clientY }) {
    tooltip.hidden = !bar && !stretch && !sample;
    if (tooltip.hidden) return;
    const [title, ...lines] = bar ? barLines(row, bar) : stretch ? idleLines(row, stretch) : sampleLines(row, sample);
    tooltip.replaceChildren(
      element("b", {}, title),
      ...lines.filter(Boolean).map((line) => element("div", { className: "soft" }, line)),
    );
    tooltip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - tooltip.offsetWidth - 20))}px`;
    tooltip.style.top = `${Math.min(clientY + 16, innerHeight - tooltip.offsetHeight - 8)}px`;
  }

  function select(place) {
    cursor = place;
    change({ focus: place ? cases[place.bar[3]] : null, critical: state.critical && !place });
  }

  function fit() {
    select(null);
    show(0, state.whole);
  }

  function openCase() {
    tooltip.hidden = true;
    if (cursor) table.reveal(cases[cursor.bar[3]]);
  }

  // Scroll the cursor's lane into the window, and return where the lane then is.
  function scrollToCursor() {
    const { y, height } = rows[cursor.lane];
    const laneTop = () => canvas.getBoundingClientRect().top + y;
    if (laneTop() < 64 || laneTop() + height > innerHeight) scrollBy(0, laneTop() - innerHeight / 2);
    return laneTop();
  }

  // Move the cursor by some lanes, or by some bars along its lane.
  function step(lanes, bars) {
    let lane = cursor ? cursor.lane + lanes : 0;
    while (rows[lane] && !barsOf(rows[lane]).length) lane += (cursor && lanes) || 1;
    if (!rows[lane]) return;
    const own = barsOf(rows[lane]);
    const from = cursor?.bar[0] ?? state.from;
    const bar = cursor && bars
      ? own[own.indexOf(cursor.bar) + bars] ?? cursor.bar
      : own.find(([, end]) => end > from) ?? own.at(-1);
    select({ lane, bar });
    if (bar[0] >= state.to || bar[1] <= state.from) pan((bar[0] + bar[1] - state.from - state.to) / 2);
    const clientX = canvas.getBoundingClientRect().left + x(centre());
    explain({ row: rows[lane], bar }, { clientX, clientY: scrollToCursor() + rows[lane].height / 2 });
  }

  // A case is known by the stage at which it failed, or else by its run.
  function locate(item) {
    switchTo("actual");
    const stages = item.stages.filter(({ attempt }) => attempt === item.extras.attempt);
    const last = stages.at(-1);
    const known = (!last.detail && stages.findLast(({ stage }) => stage === "run")) || last;
    const isKnown = ([start, , , index, stage]) => (
      index === item.index && start === known.start && data.stages[stage] === known.stage
    );
    let lane = rows.findIndex((row) => barsOf(row).some(isKnown));
    let bar = rows[lane] && barsOf(rows[lane]).find(isKnown);
    let [from, to] = [item.stages[0].start, item.stages.at(-1).end];
    if (!bar) { // It is in a bundle of short runs.
      lane = rows.findIndex(({ card, slot }) => card === known.card && slot === known.slot);
      bar = barsOf(rows[lane]).find(([, end]) => end >= known.end) ?? barsOf(rows[lane]).at(-1);
      [from, to] = bar;
    }
    select({ lane, bar });
    show(from - (to - from) / 4, to + (to - from) / 4);
    $("#timeline").scrollIntoView();
    scrollToCursor();
    canvas.focus({ preventScroll: true });
  }

  canvas.onpointerdown = (event) => {
    if (event.button) return;
    canvas.setPointerCapture(event.pointerId);
    change({ drag: { from: event.offsetX, to: event.offsetX } });
  };
  canvas.onpointermove = (event) => {
    if (state.drag) change({ drag: { ...state.drag, to: event.offsetX } });
    explain(markAt(event), event);
  };
  canvas.onpointerup = (event) => {
    if (!state.drag) return;
    const [from, to] = [state.drag.from, event.offsetX].sort((a, b) => a - b);
    const { row, bar } = markAt(event);
    change({ drag: null });
    if (to - from > 4) return show(time(from), time(to));
    select(bar && { lane: rows.indexOf(row), bar });
    openCase();
  };
  canvas.onpointercancel = () => change({ drag: null });
  canvas.onpointerleave = () => (tooltip.hidden = true);
  canvas.onblur = () => (tooltip.hidden = true);
  const KEYS = {
    ArrowLeft: () => pan((state.from - state.to) / 5),
    ArrowRight: () => pan((state.to - state.from) / 5),
    ArrowUp: () => step(-1, 0),
    ArrowDown: () => step(1, 0),
    n: () => step(0, 1),
    p: () => step(0, -1),
    "+": () => zoom(0.5),
    "=": () => zoom(0.5),
    "-": () => zoom(2),
    0: fit,
    Enter: openCase,
  };
  canvas.onkeydown = (event) => {
    const act = KEYS[event.key] ?? KEYS[event.key.toLowerCase()];
    if (!act || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    tooltip.hidden = true;
    act();
  };
  canvas.addEventListener("wheel", (event) => {
    const sideways = event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY);
    if (!sideways && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    if (sideways) pan(time(event.deltaX || event.deltaY) - time(0));
    else zoom(Math.exp(event.deltaY / 250), time(event.offsetX));
  }, { passive: false });

  for (const button of $$("[data-view]")) button.onclick = () => switchTo(button.dataset.view);
  for (const button of $$("[data-zoom]")) button.onclick = () => zoom(+button.dataset.zoom);
  $("#fit").onclick = fit;
  $("#critical").onclick = () => change({ critical: !state.critical, focus: null });
  matchMedia("(prefers-color-scheme: dark)").onchange = () => {
    colours = new Map();
    change({});
  };
  addEventListener("resize", layOut);
  switchTo(Object.keys(views)[0]);
  return { locate };
})();
