// Lines for the samples that this page has seen, and stacked bars for usage.

const MIN_SPAN_S = 30;
const MAX_SPAN_S = 300;
const GAP_S = 4; // a longer time between samples, as in a tab that slept, is not drawn over

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 5, 6, 8, 10].find((step) => step * power >= value);
}

function plot(top, marks, first, last) {
  const grid = [0, 50, 100].map((y) => shape("line", { class: "rule", x1: 0, x2: 100, y1: y, y2: y }));
  return [
    element("div", "axis top", brief(top)),
    shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true }, grid, marks),
    element("div", "axis", element("span", "", first), element("span", "", last)),
  ];
}

function stretches(samples, field) {
  const found = [];
  samples.forEach((sample, place) => {
    if (sample[field] == null) return;
    const before = samples[place - 1];
    if (before?.[field] == null || sample.time - before.time > GAP_S) found.push([]);
    found.at(-1).push(sample);
  });
  return found;
}

// `lines` maps a field of the samples to its colour. The field's name is its legend.
// A sample without that field is a time with nothing to measure, and leaves a gap.
function drawLines(id, samples, lines, remark = "") {
  const latest = samples.at(-1);
  const span = Math.max(MIN_SPAN_S, latest.time - samples[0].time);
  const fields = Object.keys(lines);
  const top = roundUp(Math.max(1, ...samples.flatMap((sample) => fields.map((field) => sample[field] ?? 0))));
  const x = (sample) => (100 - (100 * (latest.time - sample.time)) / span).toFixed(2);
  const curves = fields.map((field) => {
    const parts = stretches(samples, field).flatMap((stretch) => {
      const points = stretch
        .map((sample) => `${x(sample)},${(100 - (100 * sample[field]) / top).toFixed(1)}`)
        .join(" ");
      return [
        shape("polygon", { points: `${x(stretch[0])},100 ${points} ${x(stretch.at(-1))},100` }),
        shape("polyline", { points }),
      ];
    });
    return shape("g", lines[field], parts);
  });
  const figures = fields.map((field) =>
    element("span", lines[field], element("b", "", latest[field] == null ? "–" : whole(latest[field])), ` ${field}`),
  );
  const start = span < 120 ? `${whole(span)} s ago` : `${whole(span / 60)} min ago`;
  show(
    byId(id),
    element("div", "figures", figures, remark && element("small", { title: remark }, remark)),
    plot(top, curves, start, "now"),
  );
}

// `series` are {name, colour, values}, with a value for each of `labels`.
function stackedBars(labels, series, format) {
  const totals = labels.map((_, place) => sum(series.map((each) => each.values[place])));
  const top = roundUp(Math.max(...totals) || 1);
  const step = 100 / labels.length;
  const bars = labels.flatMap((label, place) => {
    let y = 100;
    return series
      .filter((each) => each.values[place])
      .map(({ name, colour, values }) => {
        const height = (100 * values[place]) / top;
        const box = { class: colour, x: step * (place + 0.12), width: step * 0.76, y: (y -= height), height };
        return shape("rect", box, shape("title", "", `${label}, ${name}: ${format(values[place])}`));
      });
  });
  return plot(top, bars, labels[0], labels.at(-1));
}
