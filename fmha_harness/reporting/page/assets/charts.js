// The histogram of margins, and the plots of speed.
const PLOT = { width: 530, height: 230, left: 52, right: 20, top: 22, bottom: 38 };
const SERIES = ["#2f7ed8", "#e8833a", "#2e9e6b", "#c94f9c", "#8a6fd6", "#b59a1c", "#3aa9b8", "#8b8f98", "#d23c3c", "#7a5230"];

const across = (share) => PLOT.left + share * (PLOT.width - PLOT.left - PLOT.right);
const upwards = (share) => PLOT.height - PLOT.bottom - share * (PLOT.height - PLOT.bottom - PLOT.top);

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value);
}

function plot({ top, ticks, xLabel, yLabel }, marks) {
  const levels = [0, 0.5, 1].flatMap((share) => [
    svg("line", { class: "axis", x1: across(0), x2: across(1), y1: upwards(share), y2: upwards(share) }),
    svg("text", { x: PLOT.left - 6, y: upwards(share) + 4, "text-anchor": "end" }, (top * share).toLocaleString("en-US", { maximumSignificantDigits: 3 })),
  ]);
  const centred = (share, y, words) => svg("text", { x: across(share), y, "text-anchor": "middle" }, words);
  return svg(
    "svg",
    { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, width: PLOT.width, role: "img", "aria-label": `${yLabel} by ${xLabel}` },
    levels,
    ticks.map(([share, words]) => centred(share, upwards(0) + 15, words)),
    centred(0.5, PLOT.height - 4, xLabel),
    svg("text", { x: 0, y: 11 }, yLabel),
    marks,
  );
}

function margins(cases) {
  const BINS = 20;
  const passes = cases.filter((at) => DATA.margin[at] !== null && textOf("outcome", at) === "passed");
  if (!passes.length) return null;
  const bins = groupBy(passes, (at) => Math.min(BINS - 1, Math.floor(DATA.margin[at] * BINS)));
  const top = roundUp(Math.max(2, ...[...bins.values()].map((bin) => bin.length)));
  const bars = [...bins].map(([bin, own]) => {
    const y = upwards(own.length / top);
    const box = { x: across(bin / BINS) + 1, y, width: across(1 / BINS) - across(0) - 2, height: upwards(0) - y };
    return svg("rect", { class: "bar", ...box }, svg("title", {}, `${count(own.length)} cases`));
  });
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((share) => [share, String(share)]);
  const closest = passes.sort((a, b) => DATA.margin[b] - DATA.margin[a]).slice(0, 8);
  return el(
    "div",
    { class: "row" },
    card(plot({ top, ticks, xLabel: "worst error over its bound; above 1 a case fails", yLabel: "passed cases" }, bars)),
    card(table(["margin", "closest to failing"], closest.map((at) => [DATA.margin[at].toFixed(2), caseName(at)]))),
  );
}

function speed(cases) {
  const timed = cases.filter((at) => DATA.tflops[at] && DATA.length[at]);
  const widths = ascending(timed.map((at) => DATA.width[at]));
  const colour = (width) => SERIES[widths.indexOf(width) % SERIES.length];
  return perTarget(timed, (own) => speedPlot(own, colour));
}

// A line for each head size, through the fastest case at each length. Slower cases are fainter dots.
function speedPlot(cases, colour) {
  const lengths = ascending(cases.map((at) => DATA.length[at]));
  const [low, high] = [Math.log2(lengths[0]) - 0.3, Math.log2(lengths.at(-1)) + 0.3];
  const top = roundUp(cases.reduce((most, at) => Math.max(most, DATA.tflops[at]), 0));
  const share = (length) => (Math.log2(length) - low) / (high - low);
  const point = (at) => [across(share(DATA.length[at])), upwards(DATA.tflops[at] / top)];
  const series = [...groupBy(cases, (at) => DATA.width[at])].sort(([a], [b]) => a - b);
  const marks = series.flatMap(([width, own]) => {
    const best = [...groupBy(own, (at) => DATA.length[at])]
      .sort(([a], [b]) => a - b)
      .map(([, same]) => same.reduce((a, b) => (DATA.tflops[b] > DATA.tflops[a] ? b : a)));
    const dot = (opacity) => (at) => {
      const [cx, cy] = point(at);
      const words = `${DATA.id[at]}: ${DATA.tflops[at]} TFLOP/s, ${DATA.micros[at]} µs`;
      return svg("circle", { cx, cy, r: 3.5, fill: colour(width), opacity }, svg("title", {}, words));
    };
    const line = svg("polyline", { points: best.map(point).join(" "), fill: "none", stroke: colour(width), "stroke-width": 1.5 });
    return [line, ...own.slice(0, 100).map(dot(0.3)), ...best.slice(0, 200).map(dot(1))];
  });
  const ticks = [];
  for (const length of lengths) {
    if (!ticks.length || share(length) - ticks.at(-1)[0] > 0.08) ticks.push([share(length), String(length)]);
  }
  return [
    plot({ top, ticks, xLabel: "sequence length", yLabel: "TFLOP/s, over visible keys" }, marks),
    legend(series.map(([width]) => [colour(width), `d = ${width}`])),
  ];
}
