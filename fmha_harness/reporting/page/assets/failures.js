// Groups of failures, and all that is known of one case.
const HEAT = {
  error: {
    colours: ["#f1f5f9", "#dbe7f3", "#b4cde8", "#fde08b", "#fdb863", "#f5864a", "#e0512f", "#b92020", "#7d0f1c", "#7a2fd0"],
    legend: [[1, "within the bound"], [3, "up to 2x"], [5, "16x"], [7, "1000x"], [8, "more"], [9, "NaN or Inf"]],
  },
  mask: {
    colours: ["#f1f5f9", "#9db8d9", "#d7301f", "#f5b301"],
    legend: [[0, "hidden"], [1, "seen"], [2, "seen, but should be hidden"], [3, "missed"]],
  },
};

function heatMap({ kind, title, rows }) {
  const heat = kind === "mask" ? HEAT.mask : HEAT.error;
  const lines = rows.slice(0, 64).map((row) => [...row.slice(0, 64)]);
  const columns = Math.max(1, ...lines.map((line) => line.length));
  const cell = Math.max(7, Math.min(24, Math.floor(336 / columns), Math.floor(224 / lines.length)));
  const canvas = el("canvas", { width: columns * cell, height: lines.length * cell, role: "img", "aria-label": title });
  const pen = canvas.getContext("2d");
  lines.forEach((line, y) =>
    line.forEach((digit, x) => {
      pen.fillStyle = heat.colours[Number(digit)] ?? heat.colours[0];
      pen.fillRect(x * cell, y * cell, cell - 0.5, cell - 0.5);
    }),
  );
  const key = legend(heat.legend.map(([digit, words]) => [heat.colours[digit], words]));
  return el("figure", {}, canvas, el("figcaption", {}, title, key));
}

function command(text) {
  // Each word is a box of its own, or a line would break after the dash of a flag.
  const block = el("pre", {}, text.split(/( +)/).map((word) => (word.trim() ? el("span", {}, word) : word)));
  const click = async ({ target }) => {
    getSelection().selectAllChildren(block);
    // Some browsers give a local file no clipboard. The selection is then there to copy by hand.
    const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    target.textContent = copied ? "Copied" : "Selected";
  };
  return el("div", { class: "command" }, block, el("button", { click }, "Copy"));
}

function evidence(at) {
  const figures = [
    textOf("test", at),
    `${textOf("kernel", at)} on ${textOf("device", at)}`,
    DATA.margin[at] !== null && `margin ${DATA.margin[at]}`,
    DATA.micros[at] !== null && `${DATA.micros[at]} µs`,
    DATA.tflops[at] !== null && `${DATA.tflops[at]} TFLOP/s`,
  ];
  const place = figures.filter(Boolean).join(" · ");
  return shownCase({ place, message: textOf("message", at), command: DATA.commands[at], ...DATA.details[at] });
}

function shownCase({ place, message, command: reproducer, diagnosis, output }) {
  return [
    quiet(place),
    el("p", {}, message),
    reproducer && command(reproducer),
    diagnosis && el("div", {}, diagnosis.lines.map((line) => el("p", { class: "finding" }, line))),
    diagnosis && el("div", { class: "row" }, diagnosis.maps.slice(0, 8).map(heatMap)),
    output && el("details", {}, el("summary", { class: "quiet" }, "The kernel's output"), el("pre", {}, output)),
  ];
}

function findings(cases, narrow) {
  const shown = new Set(cases);
  const draw = (found) => {
    const members = new Set(found.members);
    const click = () => narrow("one finding", (at) => members.has(at));
    return card(
      el("h3", {}, tag(found.case.outcome), `${found.severity}: ${found.title}`),
      found.facts.map(([label, words]) => el("p", {}, el("strong", {}, `${label}: `), words)),
      el("p", {}, "The smallest case is ", el("code", {}, found.case.id), " ", el("button", { click }, `List all ${members.size}`)),
      shownCase(found.case),
    );
  };
  const left = DATA.findings.filter((found) => cases.length === DATA.id.length || found.members.some((at) => shown.has(at)));
  return left.length > 0 && paged(left, 10, draw);
}

// A shrunk case is shown for as long as the filter leaves the failure that it came from.
function shrunkCases(cases) {
  const ids = new Set(DATA.shrunk.length ? cases.map((at) => DATA.id[at]) : []);
  const draw = (small) =>
    card(
      el("h3", {}, tag(small.outcome), el("code", {}, small.id)),
      el("p", {}, "Shrunk from ", el("code", {}, small.of), small.finished ? "" : " until a limit was reached; a smaller case may exist"),
      shownCase(small),
    );
  const shown = DATA.shrunk.filter((small) => ids.has(small.of) || cases.length === DATA.id.length);
  return shown.length > 0 && paged(shown, 3, draw);
}

function failureGroups(cases, narrow) {
  const shown = new Set(cases.filter((at) => FAILS.has(textOf("outcome", at))));
  const draw = (group) => {
    const members = new Set(group.members);
    const example = shown.has(group.example) ? group.example : group.members.find((at) => shown.has(at));
    const click = () => narrow("one group", (at) => members.has(at));
    return card(
      el("h3", {}, tag(group.outcome), group.headline),
      group.evidence && el("p", { class: "quiet evidence" }, `This condition is ${group.evidence}.`),
      el("p", {}, "For example ", el("code", {}, DATA.id[example]), " ", el("button", { click }, "List all")),
      evidence(example),
    );
  };
  const groups = DATA.groups.filter((group) => group.members.some((at) => shown.has(at)));
  return groups.length > 0 && paged(groups, 10, draw);
}

function caseList(cases) {
  const draw = (at) => {
    const toggle = ({ target }) => target.children.length === 1 && fill(target, {}, evidence(at));
    const summary = el("summary", {}, tag(textOf("outcome", at)), caseName(at));
    return el("details", { class: "case", toggle }, summary);
  };
  const byFailure = groupBy(cases, (at) => FAILS.has(textOf("outcome", at)));
  const ordered = (byFailure.get(true) ?? []).concat(byFailure.get(false) ?? []);
  return ordered.length ? card(paged(ordered, 25, draw)) : quiet("No case matches the filter.");
}
