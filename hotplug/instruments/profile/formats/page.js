"use strict";
// Names and source come from the profiled program. They reach the page only as text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const ROW = 22;
const NARROWEST = 0.0008;
const HUES = [24, 145, 275, 48, 340, 180, 95, 305];
const KINDS = { span: "#e6dcc3", operator: "#8fd3e0", program: "#a9c4ea", library: "#d3d8df" };

const sources = data.sources;
const frames = data.frames.map(([name, index, line, first, kind]) => (
  { name, source: sources[index], line, first, kind, key: JSON.stringify([name, index, first, kind]) }
));
const plugins = [...new Set(sources.map((source) => source.plugin).filter(Boolean))].sort();
const view = { root: null, focus: null, owners: null, bars: new Map(), group: null };

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function percent(part, whole = view.root.total) {
  const share = whole ? (100 * part) / whole : 0;
  return share > 0 && share < 0.05 ? "<0.1%" : `${share.toFixed(1)}%`;
}

const placeOf = ({ source, line }) => `${source.file}:${line}`;
const ownerOf = (source) => (source?.plugin ? `${source.plugin} generation ${source.generation}` : "");
const generationsOf = (source) => sources
  .filter((other) => other === source || (source.plugin && other.plugin === source.plugin && other.file === source.file))
  .sort((a, b) => a.generation - b.generation);

function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  return seconds >= 1e-3 ? `${(seconds * 1e3).toFixed(1)} ms` : `${(seconds * 1e6).toFixed(0)} µs`;
}

function colourOf(source) {
  if (!source?.plugin) return source?.library ? KINDS.library : KINDS.program;
  const hue = HUES[plugins.indexOf(source.plugin) % HUES.length];
  return `hsl(${hue} 78% ${[79, 63, 71][(source.generation - 1) % 3]}%)`;
}

function swatch(source) {
  const made = element("i", "swatch");
  made.style.background = colourOf(source);
  return made;
}

// The tree has one node for each function on a path. Heat is kept by source and line.

function newNode(frame, parent) {
  return { frame, parent, depth: parent ? parent.depth + 1 : 0, total: 0, own: 0, children: new Map(), lines: new Map() };
}

const add = (map, key, seconds) => map.set(key, (map.get(key) ?? 0) + seconds);

function stackOf(number) {
  const stack = [];
  for (let at = number; at !== -1; at = data.nodes[at][0]) stack.push(frames[data.nodes[at][1]]);
  return stack.reverse();
}

function count(stack, seconds) {
  let node = view.root;
  node.total += seconds;
  let caller = null;
  for (const frame of stack) {
    // An operator stays apart from its namesakes on other lines.
    const calledAt = frame.kind === "operator" ? caller : null;
    const key = `${frame.key}${calledAt?.line ?? ""}`;
    if (!node.children.has(key)) node.children.set(key, { ...newNode(frame, node), calledAt });
    node = node.children.get(key);
    if (frame.source) caller = frame;
    node.total += seconds;
    add(node.lines, frame.line, seconds);
  }
  node.own += seconds;
  const heated = new Set();
  for (const { source, line } of stack.filter((frame) => frame.source)) {
    const place = `${source.index}:${line}`;
    if (!heated.has(place)) add(source.heat, line, seconds);
    heated.add(place);
  }
  const source = stack.findLast((frame) => frame.source?.plugin)?.source;
  const owner = view.owners.get(ownerOf(source)) ?? { source, seconds: 0 };
  view.owners.set(ownerOf(source), { ...owner, seconds: owner.seconds + seconds });
}

function build() {
  const chosen = $("thread").selectedIndex;
  view.root = newNode({ name: $("thread").value, kind: "root" }, null);
  view.owners = new Map();
  sources.forEach((source, index) => Object.assign(source, { index, heat: new Map() }));
  for (const [, totals] of chosen ? [data.tracks[chosen - 1]] : data.tracks) {
    for (const [stack, seconds] of totals) count(stackOf(stack), seconds);
  }
  drawLegend();
  zoom(view.root);
  // A profile that spans a reload opens with the generations side by side.
  const hot = data.hot.map(([number]) => frames[number]);
  const first = hot.find(({ source }) => generationsOf(source).length > 1) ?? hot[0];
  if (first) showSource(first.source, first.line);
}

// The flame graph.

function zoom(node) {
  view.focus = node;
  view.bars = new Map();
  for (let above = node.parent; above; above = above.parent) addBar(above, 0, 1).classList.add("above");
  const deepest = addBars(node, 0);
  const canvas = element("div", "", ...view.bars.keys());
  canvas.style.height = `${(deepest + 1) * ROW}px`;
  $("flame").replaceChildren(view.root.total ? canvas : element("p", "empty", "No samples."));
  $("reset").disabled = node === view.root;
  describe(node);
  search();
}

function addBars(node, left) {
  let deepest = node.depth;
  addBar(node, left, node.total / view.focus.total);
  for (const child of [...node.children.values()].sort(inOrder)) {
    const width = child.total / view.focus.total;
    if (width >= NARROWEST) deepest = Math.max(deepest, addBars(child, left));
    left += width;
  }
  return deepest;
}

// By name, so that the generations of one function stand side by side.
function inOrder({ frame: a }, { frame: b }) {
  return (a.source?.file ?? "").localeCompare(b.source?.file ?? "") || a.name.localeCompare(b.name)
    || (a.source?.generation ?? 0) - (b.source?.generation ?? 0);
}

function addBar(node, left, width) {
  const { name, source, kind } = node.frame;
  const aside = node.calledAt ? placeOf(node.calledAt) : ownerOf(source) || source?.file;
  const bar = element("div", `bar ${kind}`, name, element("small", "", aside ?? ""));
  bar.classList.toggle("narrow", width < 0.018);
  const background = kind === "python" ? colourOf(source) : KINDS[kind] ?? KINDS.library;
  Object.assign(bar.style, { left: `${left * 100}%`, width: `${width * 100}%`, top: `${node.depth * ROW}px`, background });
  if (width > 0.02) bar.tabIndex = 0;
  view.bars.set(bar, node);
  return bar;
}

function describe({ frame, total, own, calledAt }) {
  const place = frame.source ? `${frame.source.file}:${frame.first}` : calledAt && `called at ${placeOf(calledAt)}`;
  const times = `${duration(total)} (${percent(total)})${own ? `, of which ${duration(own)} in itself` : ""}`;
  $("detail").textContent = [frame.name, place, ownerOf(frame.source), times].filter(Boolean).join("  ·  ");
}

function choose(node) {
  zoom(node);
  let shown = node;
  while (shown && !shown.frame.source) shown = shown.parent;
  if (node.calledAt) showSource(node.calledAt.source, node.calledAt.line);
  else if (shown) showSource(shown.frame.source, [...shown.lines].sort((a, b) => b[1] - a[1])[0][0]);
}

function search() {
  const wanted = $("search").value.trim().toLowerCase();
  const matches = ({ frame: { name, source, kind } }) => kind !== "root" && wanted !== "" && (
    view.group ? ownerOf(source).toLowerCase() === wanted
      : `${name}\n${source?.file ?? ""}\n${ownerOf(source)}`.toLowerCase().includes(wanted)
  );
  const inside = (node) => (matches(node) ? node.total : [...node.children.values()].reduce((sum, child) => sum + inside(child), 0));
  for (const [bar, node] of view.bars) bar.classList.toggle("match", matches(node));
  $("flame").classList.toggle("searching", wanted !== "");
  $("matched").textContent = wanted ? `${percent(inside(view.root))} matched` : "";
}

// The panels.

function drawLegend() {
  const owners = [...view.owners].sort((a, b) => b[1].seconds - a[1].seconds);
  $("legend").replaceChildren(...owners.map(([name, { source, seconds }]) => {
    const chip = element("button", "", swatch(source), name || "the program", element("b", "", percent(seconds)));
    chip.onclick = () => {
      view.group = $("search").value = $("search").value === name ? "" : name;
      search();
      if (source) showSource(source, null);
    };
    return chip;
  }));
}

function drawHotLines() {
  const whole = data.tracks.flatMap(([, totals]) => totals).reduce((sum, [, seconds]) => sum + seconds, 0);
  $("hot").replaceChildren(...data.hot.map(([number, seconds]) => {
    const { source, line } = frames[number];
    const generation = source.plugin ? ` · generation ${source.generation}` : "";
    const text = source.lines.find(([at]) => at === line)?.[1].trim() ?? "";
    const place = element("span", "", swatch(source), `${source.file.split("/").pop()}:${line}${generation}`);
    const row = element("button", "hot", element("b", "", percent(seconds, whole)), place, element("code", "", text));
    row.title = `${source.file}:${line}`;
    row.onclick = () => showSource(source, line);
    return row;
  }));
}

function showSource(chosen, line) {
  const shown = generationsOf(chosen);
  const hottest = shown.flatMap((source) => [...source.heat.values()]).reduce((a, b) => Math.max(a, b), 0);
  const panels = shown.map((source) => sourcePanel(source, hottest, source === chosen ? line : null));
  $("sources").replaceChildren(...panels);
  for (const code of $("sources").querySelectorAll(".code")) {
    const row = code.querySelector(".chosen") ?? code.querySelector(".hottest");
    if (row) code.scrollTop = row.offsetTop - code.clientHeight / 3;
  }
  const before = panels[Math.max(0, shown.indexOf(chosen) - 1)];
  $("sources").scrollLeft = before.offsetLeft - panels[0].offsetLeft;
}

function sourcePanel(source, hottest, chosen) {
  const most = [...source.heat.values()].reduce((a, b) => Math.max(a, b), 0);
  const rows = source.lines.map(([number, text], index) => {
    const heat = source.heat.get(number) ?? 0;
    const row = element("div", "line", element("span", "share", heat ? percent(heat) : ""),
      element("span", "number", String(number)), element("span", "text", text));
    if (heat) row.style.background = `rgb(240 90 40 / ${0.07 + (0.43 * heat) / hottest})`;
    row.classList.toggle("chosen", number === chosen);
    row.classList.toggle("hottest", heat > 0 && heat === most);
    row.classList.toggle("after-gap", index > 0 && source.lines[index - 1][0] !== number - 1);
    return row;
  });
  const body = rows.length ? element("div", "code", ...rows) : element("p", "empty", "The source is not in this profile.");
  const generation = element("small", "", source.plugin ? `generation ${source.generation}` : "");
  return element("section", "", element("h2", "", generation, swatch(source), source.file), body);
}

function begin() {
  const samples = data.samples ? `${data.samples.toLocaleString("en")} samples` : "";
  const about = [`${data.mode} time over ${duration(data.duration)}`, samples, data.started];
  $("about").textContent = about.filter(Boolean).join("  ·  ");
  $("notes").append(...data.notes.map((note) => element("li", "", note)));
  $("thread").append(...["all threads", ...data.tracks.map(([name]) => name)].map((name) => new Option(name)));
  $("thread").onchange = build;
  $("search").oninput = () => { view.group = null; search(); };
  $("reset").onclick = () => zoom(view.root);
  const nodeAt = (event) => view.bars.get(event.target.closest(".bar"));
  $("flame").onclick = (event) => nodeAt(event) && choose(nodeAt(event));
  $("flame").onkeydown = (event) => { if (event.key === "Enter" && nodeAt(event)) choose(nodeAt(event)); };
  $("flame").onmouseover = (event) => describe(nodeAt(event) ?? view.focus);
  $("flame").onmouseleave = () => describe(view.focus);
  document.onkeydown = (event) => {
    if (event.key === "Escape") {
      $("search").value = "";
      zoom(view.root);
    } else if (event.key === "/" && event.target !== $("search")) {
      event.preventDefault();
      $("search").focus();
    }
  };
  build();
  drawHotLines();
}

begin();
