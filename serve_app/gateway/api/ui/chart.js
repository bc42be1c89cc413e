// A line chart of the samples that this page has seen.

const MIN_SPAN_S = 30;
const MAX_SPAN_S = 300;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 5, 6, 8, 10].find((step) => step * power >= value);
}

function stretches(samples, field) {
  const found = [[]];
  for (const sample of samples) {
    if (sample[field] === null) found.push([]);
    else found.at(-1).push(sample);
  }
  return found.filter((stretch) => stretch.length);
}

// `lines` maps a field of the samples to its colour. The field's name is its legend.
// A null is a time with nothing to measure, and leaves a gap.
function drawChart(panel, samples, lines, remark = "") {
  const latest = samples.at(-1);
  const span = Math.max(MIN_SPAN_S, latest.time - samples[0].time);
  const fields = Object.keys(lines);
  const top = roundUp(Math.max(1, ...samples.flatMap((sample) => fields.map((field) => sample[field]))));
  const x = (sample) => 100 - (100 * (latest.time - sample.time)) / span;

  const grid = [0, 50, 100].map((y) => shape("line", { class: "grid", x1: 0, x2: 100, y1: y, y2: y }));
  const curves = fields.map((field) => {
    const parts = stretches(samples, field).flatMap((stretch) => {
      const points = stretch.map((sample) => `${x(sample)},${100 - (100 * sample[field]) / top}`).join(" ");
      const area = shape("polygon", { points: `${x(stretch[0])},100 ${points} ${x(stretch.at(-1))},100` });
      return [area, shape("polyline", { points })];
    });
    return shape("g", { class: lines[field] }, ...parts);
  });
  const figures = fields.map((field) =>
    element("span", lines[field], element("b", "", latest[field] === null ? "–" : whole(latest[field])), field),
  );
  const start = span < 120 ? `${whole(span)} s ago` : `${whole(span / 60)} min ago`;
  panel.replaceChildren(
    panel.firstElementChild,
    element("div", "figures", ...figures, ...(remark ? [element("small", "", remark)] : [])),
    element("div", "axis", whole(top)),
    shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true }, ...grid, ...curves),
    element("div", "axis", element("span", "", start), element("span", "", "now")),
  );
}
