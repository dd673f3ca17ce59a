// Every node is made here. Strings become text nodes, so nothing in a report is ever parsed as markup.
const DATA = JSON.parse(document.getElementById("data").textContent);
const FAILS = new Set(DATA.outcomes.filter((outcome) => outcome.fails).map((outcome) => outcome.name));

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

const el = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const textOf = (column, at) => DATA[column].values[DATA[column].codes[at]];
const count = (number) => number.toLocaleString("en-US");
const tone = (outcome) => (FAILS.has(outcome) ? "bad" : outcome === "passed" ? "good" : "idle");
const tag = (outcome) => el("span", { class: `tag ${tone(outcome)}` }, outcome);
const quiet = (text) => el("p", { class: "quiet" }, text);
const card = (...children) => el("div", { class: "card" }, ...children);
const ascending = (numbers) => [...new Set(numbers)].sort((a, b) => a - b);

// With its device, and its kernel if there are several.
function caseName(at) {
  const place = [textOf("device", at), DATA.kernel.values.length > 1 && textOf("kernel", at)].filter(Boolean).join(" · ");
  return el("span", {}, el("code", {}, DATA.id[at]), " ", el("span", { class: "quiet place" }, place));
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

function table(headers, rows) {
  const line = (cell, values) => el("tr", {}, values.map((value) => el(cell, {}, value)));
  return el("table", { class: "list" }, line("th", headers), rows.map((row) => line("td", row)));
}

function legend(entries) {
  const swatch = ([colour, words]) => {
    const box = el("i", {});
    box.style.background = colour;
    return el("span", {}, box, words);
  };
  return el("div", { class: "legend" }, entries.map(swatch));
}

// Draws `step` items at a time, so that the size of a report does not slow the page down.
function paged(items, step, draw, attributes = {}) {
  const box = el("div", attributes);
  const show = (start) => {
    box.append(...items.slice(start, start + step).map(draw));
    const left = items.length - start - step;
    const click = (event) => {
      event.target.remove();
      show(start + step);
    };
    if (left > 0) box.append(el("button", { click }, `Show more (${count(left)} left)`));
  };
  show(0);
  return box;
}

// One card for each pair of kernel and device.
function perTarget(cases, draw) {
  const targets = groupBy(cases, (at) => DATA.kernel.codes[at] * DATA.device.values.length + DATA.device.codes[at]);
  const titled = (own) =>
    card(el("h3", {}, textOf("device", own[0]), " ", el("span", { class: "quiet" }, textOf("kernel", own[0]))), draw(own));
  return cases.length > 0 && paged([...targets.values()], 12, titled, { class: "row" });
}
