// The filter, and the drawing of every section from the cases that it leaves.
const EVERY = DATA.id.map((_, at) => at);
const BY_OUTCOME = groupBy(EVERY, (at) => textOf("outcome", at));
const SECTIONS = { findings, shrunk: shrunkCases, groups: failureGroups, coverage, grids, skips, margins, speed, cases: caseList };
const SEARCHED = ["kernel", "device", "test", "message", "outcome"];
const byId = (id) => document.getElementById(id);
const chosen = { outcomes: new Set(), part: null };
const lowerIds = DATA.id.map((id) => id.toLowerCase());

// A word that ends in a digit must end there too, so that s1 does not find s128.
function wordTest(word) {
  const literal = word.replace(/[^\w]/g, "\\$&");
  const pattern = new RegExp(/\d$/.test(word) ? `${literal}(?!\\d)` : literal);
  const hits = SEARCHED.map((name) => [DATA[name].codes, DATA[name].values.map((text) => pattern.test(text.toLowerCase()))]);
  return (at) => pattern.test(lowerIds[at]) || hits.some(([codes, found]) => found[codes[at]]);
}

function filtered() {
  let cases = chosen.part ? EVERY.filter(chosen.part.holds) : EVERY;
  if (chosen.outcomes.size) cases = cases.filter((at) => chosen.outcomes.has(textOf("outcome", at)));
  for (const word of byId("filter").value.toLowerCase().split(/\s+/).filter((word) => word && word !== "-")) {
    const negated = word.startsWith("-");
    const found = wordTest(word.slice(Number(negated)));
    cases = cases.filter((at) => found(at) !== negated);
  }
  return cases;
}

function narrow(words, holds) {
  chosen.part = words === null ? null : { words, holds };
  draw();
  if (chosen.part) byId("cases").scrollIntoView();
}

function outcomeChip([name, own]) {
  const click = ({ target }) => {
    if (!chosen.outcomes.delete(name)) chosen.outcomes.add(name);
    target.setAttribute("aria-pressed", chosen.outcomes.has(name));
    draw();
  };
  return el("button", { class: tone(name), "aria-pressed": false, click }, `${count(own.length)} ${name}`);
}

function draw() {
  const cases = filtered();
  const part = chosen.part ? [" ", el("button", { click: () => narrow(null) }, `${chosen.part.words} ×`)] : [];
  byId("shown").replaceChildren(`${count(cases.length)} of ${count(EVERY.length)} cases`, ...part);
  for (const [id, section] of Object.entries(SECTIONS)) {
    const content = section(cases, narrow);
    byId(id).hidden = !content;
    byId(id).lastElementChild.replaceChildren(content || "");
  }
}

function start() {
  const failed = Object.keys(DATA.commands).length + DATA.failedTests;
  const passed = BY_OUTCOME.get("passed")?.length ?? 0;
  const counts = failed ? `${count(failed)} failed, ${count(passed)} passed` : passed ? `${count(passed)} passed, none failed` : "Nothing was verified";
  const verdict = DATA.partial ? `Part of a run: ${counts}` : counts;
  byId("verdict").textContent = verdict;
  byId("verdict").className = failed ? "bad" : passed && !DATA.partial ? "good" : "idle";
  document.title = `${verdict} · fmha-harness`;
  byId("sources").textContent = DATA.reports.map(({ name, started }) => (started ? `${name} (${started})` : name)).join(", ");
  byId("notices").append(...DATA.notices.map((notice) => el("p", { class: "notice" }, notice)));
  byId("chips").append(...[...BY_OUTCOME].sort(([, a], [, b]) => b.length - a.length).map(outcomeChip));
  let pause;
  byId("filter").addEventListener("input", () => {
    clearTimeout(pause);
    pause = setTimeout(draw, 100);
  });
  draw();
}

start();
