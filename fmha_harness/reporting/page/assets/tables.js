// The grids of outcomes, the coverage, and the skips.
const MOST_ALONG_AN_AXIS = 20;

// Sizes as they are if they are few, or else in ranges up to each power of two.
function axis(cases, column) {
  const exact = new Set(cases.map((at) => column[at])).size <= MOST_ALONG_AN_AXIS;
  const place = (at) => (exact || column[at] < 2 ? column[at] : 2 ** Math.ceil(Math.log2(column[at])));
  return { place, marks: ascending(cases.map(place)), label: (mark) => (exact ? `${mark}` : `≤${mark}`) };
}

function gridCell(own, shape, narrow) {
  if (!own) return el("td", {});
  const outcomes = [...groupBy(own, (at) => textOf("outcome", at))];
  const total = (wanted) => outcomes.reduce((sum, [name, some]) => sum + (tone(name) === wanted ? some.length : 0), 0);
  const [failed, passed] = [total("bad"), total("good")];
  const click = () => {
    const members = new Set(own);
    narrow(shape, (at) => members.has(at));
  };
  const title = `${shape}: ${outcomes.map(([name, some]) => `${count(some.length)} ${name}`).join(", ")}`;
  const words = failed ? `${failed}/${failed + passed}` : passed ? `${passed}` : "–";
  return el("td", {}, el("button", { class: failed ? "bad" : passed ? "good" : "idle", title, click }, words));
}

function grids(cases, narrow) {
  const shaped = cases.filter((at) => DATA.length[at] !== null);
  const draw = (own) => {
    const [lengths, widths] = [axis(own, DATA.length), axis(own, DATA.width)];
    const rows = groupBy(own, widths.place);
    const line = (width) => {
      const cells = groupBy(rows.get(width) ?? [], lengths.place);
      const shape = (length) => `s ${lengths.label(length)}, d ${widths.label(width)}`;
      return el("tr", {}, el("th", {}, widths.label(width)), lengths.marks.map((s) => gridCell(cells.get(s), shape(s), narrow)));
    };
    const head = el("tr", {}, el("th", {}, "d \\ s"), lengths.marks.map((length) => el("th", {}, lengths.label(length))));
    return el("table", { class: "grid" }, head, widths.marks.map(line));
  };
  const key = "Green: cases passed. Red: failed, of those that passed or failed. Grey: nothing was verified. Click a cell to list it.";
  return shaped.length > 0 && el("div", {}, quiet(key), perTarget(shaped, draw));
}

// For each name in a column of lists, the cases that have it.
function byName(cases, column) {
  const found = new Map();
  for (const [code, own] of groupBy(cases, (at) => DATA[column].codes[at])) {
    for (const name of DATA[column].values[code]) found.set(name, (found.get(name) ?? []).concat(own));
  }
  return found;
}

function coverage(cases, narrow) {
  const shaped = cases.filter((at) => DATA.length[at] !== null);
  const draw = (own) => {
    const [features, regimes] = [byName(own, "feature"), byName(own, "regime")];
    const line = (name, some) => {
      const cells = byName(some, "regime");
      return el("tr", {}, el("th", {}, name), DATA.regimes.map((regime) => gridCell(cells.get(regime), `${name}, ${regime}`, narrow)));
    };
    const head = el("tr", {}, el("th", {}), DATA.regimes.map((regime) => el("th", {}, regime)));
    const rows = DATA.features.filter((name) => features.has(name)).map((name) => line(name, features.get(name)));
    const gaps = (words, names, found) => {
      const missing = names.filter((name) => !found.get(name)?.some((at) => textOf("outcome", at) === "passed"));
      return missing.length > 0 && el("p", { class: "gaps" }, el("b", {}, `${words}: `), missing.join(", "));
    };
    const grid = el("table", { class: "grid coverage" }, head, line("all cases", own), rows);
    return [grid, gaps("Regimes in which no case passed", DATA.regimes, regimes), gaps("Features that no passing case asked for", DATA.features, features)];
  };
  const key = "Green: cases passed. Red: failed, of all that ran. Empty: no case. A feature counts where a case asks for it and it changes the answer; a case may lie in several regimes.";
  return shaped.length > 0 && el("div", {}, quiet(key), perTarget(shaped, draw));
}

function skips(cases, narrow) {
  const byRule = groupBy(cases.filter((at) => textOf("rule", at)), (at) => textOf("rule", at));
  const row = ([rule, own]) => {
    const reasons = [...groupBy(own, (at) => textOf("message", at))].sort(([, a], [, b]) => b.length - a.length);
    const more = reasons.length > 1 ? ` (and ${count(reasons.length - 1)} other reasons)` : "";
    const click = () => narrow(rule, (at) => textOf("rule", at) === rule);
    return [el("button", { click }, rule), count(own.length), reasons[0][0].replace(`${rule}: `, "") + more];
  };
  const rows = [...byRule].sort(([, a], [, b]) => b.length - a.length).slice(0, 200).map(row);
  return rows.length > 0 && card(table(["rule", "cases", "commonest reason"], rows));
}
