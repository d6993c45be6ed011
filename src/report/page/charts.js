// Line and point charts.

function roundTicks(low, high, whole) {
  const rough = (high - low) / 5,
    power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(whole ? 1 : 0, power * [1, 2, 5, 10].find((factor) => factor * power >= rough));
  const first = Math.ceil(low / step);
  return range(Math.floor(high / step) - first + 1).map((i) => (first + i) * step);
}

function powerTicks(low, high) {
  const first = Math.floor(Math.log10(low)),
    decades = Math.ceil(Math.log10(high)) - first;
  const powers = range(decades + 1)
    .filter((i) => i % Math.ceil(decades / 7) === 0)
    .map((i) => 10 ** (first + i));
  const ticks = powers.flatMap((power) => (decades > 3 ? [power] : [power, 2 * power, 5 * power]));
  return ticks.filter((tick) => tick >= low && tick <= high);
}

// Lays `values` out between two pixels. A logarithmic axis falls back on a plain one if it would span little.
function axis(values, from, to, { logarithmic = false, fromZero = false, whole = false }) {
  const positive = values.filter((value) => value > 0);
  if (logarithmic && most(positive) > 20 * least(positive)) {
    const low = least(positive) / 1.5,
      high = most(positive) * 1.5;
    const at = (value) => from + ((to - from) * Math.log(Math.max(value, low) / low)) / Math.log(high / low);
    return { at, ticks: powerTicks(low, high) };
  }
  const margin = 0.05 * (most(values) - least(values) || most(values) || 1);
  const low = fromZero ? 0 : Math.max(0, least(values) - margin),
    high = most(values) + margin;
  return { at: (value) => from + ((to - from) * (value - low)) / (high - low), ticks: roundTicks(low, high, whole) };
}

// `line` and `marks` are lists of {x, y}; a mark also has a `name`, and may be `here`. Each of `x` and `y` holds the
// options of an axis, its `title`, and how to `show` a value.
function chart({ width, height, x, y, line = [], marks = [] }) {
  const left = 56,
    right = width - 16,
    top = 26,
    bottom = height - 36,
    all = [...line, ...marks];
  const across = axis(
      all.map((p) => p.x),
      left,
      right,
      x,
    ),
    up = axis(
      all.map((p) => p.y),
      bottom,
      top,
      y,
    );
  const text = (px, py, anchor, words, more = {}) =>
    svg("text", { x: px, y: py, "text-anchor": anchor, ...more }, words);
  const dot = (p, kind, r) =>
    svg("circle", {
      class: kind,
      cx: across.at(p.x),
      cy: up.at(p.y),
      r,
      tip: () => [p.name, `${x.title}: ${x.show(p.x)}`, `${y.title}: ${y.show(p.y)}`].filter(Boolean).join("\n"),
    });
  // A name takes the first corner of its mark where it covers nothing; with none, it is left to the tooltip.
  const taken = marks.map((p) => [across.at(p.x) - 5, across.at(p.x) + 5, up.at(p.y) - 5, up.at(p.y) + 5]);
  const isFree = ([x1, x2, y1, y2]) =>
    x1 >= left && x2 <= width && y1 >= 12 && y2 <= bottom && taken.every(([a, b, c, d]) => x2 <= a || b <= x1 || y2 <= c || d <= y1);
  const name = (p) => {
    const px = across.at(p.x),
      py = up.at(p.y),
      length = 7.5 * p.name.length;
    const corners = [-8, 16, -22].flatMap((dy) => [px + 8, px - 8 - length].map((x1) => [x1, x1 + length, py + dy - 11, py + dy + 3]));
    const box = corners.find(isFree);
    if (!box) return null;
    taken.push(box);
    return text(box[0] > px ? box[0] : box[1], box[3] - 3, box[0] > px ? "start" : "end", p.name, { class: "name" });
  };
  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${y.title} against ${x.title}` },
    up.ticks.map((tick) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: up.at(tick), y2: up.at(tick) }),
      text(left - 8, up.at(tick) + 4, "end", y.show(tick)),
    ]),
    across.ticks.map((tick) => text(across.at(tick), bottom + 16, "middle", x.show(tick))),
    text(0, 11, "start", y.title),
    text(right, height - 3, "end", x.title),
    line.length > 0 &&
      svg("polyline", { class: "line", points: line.map((p) => `${across.at(p.x)},${up.at(p.y)}`).join(" ") }),
    line.map((p) => dot(p, line.length > 1 ? "target" : "dot", 5)),
    marks.map((p) => [name(p), dot(p, p.here ? "here" : "dot", p.here ? 6 : 4)]),
  );
}
