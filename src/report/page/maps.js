// The heat maps: layer by role or kind of matrix, and layer by expert.

// A measure gives one number for a set of groups, or null where it has none. Cells that `isPlain` stay grey.
const BITS = {
  name: "bits a weight",
  of: (groups) => (8 * sum(groups, (g) => g.bytes)) / sum(groups, (g) => g.parameters),
  show: (bits) => bits.toFixed(2),
  brief: (bits) => (bits < 9.95 ? bits.toFixed(1) : bits.toFixed(0)),
  isPlain: (bits) => bits >= 16,
  plain: "float",
  scale: (values) => colourScale(BLUES, values, { logarithmic: true, spread: 1.3 }),
};

const briefPercent = (share) =>
  share > 0 && share < 0.0005 ? "<.1" : (100 * share).toFixed(share > 0 && share < 0.0995 ? 1 : 0);

const WEIGHT_ERROR = {
  name: "weight error",
  of(groups) {
    const measured = groups.filter((g) => g.errors);
    const error = sum(measured, (g) => g.error_squares);
    return measured.length ? error && Math.sqrt(error / (sum(measured, (g) => g.source_squares) || error)) : null;
  },
  show: percent,
  brief: briefPercent,
  isPlain: (error) => error === 0,
  plain: "exact",
  scale: (values) => colourScale(REDS, values, { spread: 1.3 }),
};

function damageMeasure(model) {
  const total = sum(model.groups, (g) => g.damage ?? 0);
  return {
    name: "of the predicted damage",
    of: (groups) => total && sum(groups, (g) => g.damage ?? 0) / total,
    show: percent,
    brief: briefPercent,
    isPlain: (share) => share <= 0,
    plain: "none",
    scale: (values) => colourScale(REDS, values, { logarithmic: true, spread: 2, reach: 50 }),
  };
}

function describeCell(title, groups, measures) {
  const schemes = [...groupBy(groups, (g) => g.scheme)].map(
    ([scheme, alike]) =>
      `${scheme}: ${counted(
        sum(alike, (g) => g.count),
        "matrix",
        "matrices",
      )}`,
  );
  const figures = measures.filter((m) => m.of(groups) !== null).map((m) => `${m.show(m.of(groups))} ${m.name}`);
  const weight = `${amount(sum(groups, (g) => g.parameters))} parameters in ${size(sum(groups, (g) => g.bytes))}`;
  return [title, ...figures, weight, ...schemes].join("\n");
}

// One cell is in the tab order, and the arrow keys lead to the others.
function moveFocus(event) {
  const [across, down] =
    { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key] ?? [];
  if (across === undefined) return;
  const from = event.target.dataset,
    cells = [...event.currentTarget.querySelectorAll(".cell")];
  const inLine = cells.filter((cell) => (across ? cell.dataset.row === from.row : cell.dataset.layer === from.layer));
  inLine[inLine.indexOf(event.target) + across + down]?.focus();
  event.preventDefault();
}

// `view` has the `measures` for tooltips, whether rows go `byKind`, and what to do on a `pick`.
function heatMap(model, measure, view) {
  const matrices = model.groups.filter((g) => g.matrix && !g.dropped);
  const inside = matrices.filter((g) => g.layer >= 0).sort((a, b) => a.order - b.order);
  const rows = [...groupBy(inside, (g) => (view.byKind ? g.kind : g.role))].map(([label, groups]) => [
    label,
    groupBy(groups, (g) => g.layer),
  ]);
  const outside = [
    ...groupBy(
      matrices.filter((g) => g.layer < 0),
      (g) => g.role,
    ),
  ];
  const values = rows.flatMap(([, layers]) => [...layers.values()].map(measure.of));
  const coloured = (all) => all.filter((value) => value !== null && !measure.isPlain(value));
  const apart = outside.map(([, groups]) => measure.of(groups));
  const scale = measure.scale(coloured(values).length ? coloured(values) : coloured(apart));

  const cell = (title, groups, hasRoom, attributes) => {
    const value = measure.of(groups),
      known = value !== null;
    return html(
      "button",
      {
        class: "cell",
        ...attributes,
        "aria-label": `${title}: ${known ? measure.show(value) : "unknown"} ${measure.name}`,
        style: known && !measure.isPlain(value) ? scale.style(value) : {},
        tip: () => describeCell(title, groups, view.measures),
        click: () => view.pick(title, groups),
      },
      !known ? "?" : hasRoom && measure.brief(value),
    );
  };

  const width = Math.min(innerWidth, 1240) - (view.byKind ? 330 : 190);
  const hasRoom = width / model.layers >= 19,
    every = hasRoom ? 1 : 5;
  const layers = range(model.layers);
  const grid = html(
    "div",
    {
      class: "map",
      style: { gridTemplateColumns: `max-content repeat(${model.layers}, minmax(7px, 1fr))` },
      keydown: moveFocus,
    },
    html("span", { class: "label" }),
    layers.map((layer) => html("span", { class: "tick" }, layer % every ? "" : layer)),
  );
  for (const [row, [label, cells]] of rows.entries()) {
    const at = (layer) => ({ tabindex: -1, "data-row": row, "data-layer": layer });
    fill(grid, {}, [
      html("span", { class: "label", tip: () => label }, label),
      layers.map((n) => (cells.has(n) ? cell(`${label}, layer ${n}`, cells.get(n), hasRoom, at(n)) : html("i", {}))),
    ]);
  }
  grid.querySelector(".cell")?.setAttribute("tabindex", 0);
  const hasPlain = [...values, ...apart].some((value) => value !== null && measure.isPlain(value));
  return [
    rows.length > 0 && html("div", { class: "scroll" }, grid),
    html(
      "div",
      { class: "legend" },
      scale.legend(measure.show),
      hasPlain && legendEntry(measure.plain),
      html(
        "span",
        { class: "outside" },
        outside.map(([role, groups]) => html("span", {}, role, cell(role, groups, true, {}))),
      ),
    ),
  ];
}

// `rows` are [layer, a value for each expert]. There may be 50,000, so each is a pixel and not an element.
function expertMap(rows, scale, describe) {
  const experts = most(rows.map(([, values]) => values.length));
  const tip = (event) => {
    const box = event.target.getBoundingClientRect();
    const row = rows[Math.floor(((event.clientY - box.top) / box.height) * rows.length)];
    const expert = Math.floor(((event.clientX - box.left) / box.width) * experts);
    return row?.[1][expert] != null && `layer ${row[0]}, expert ${expert}\n${describe(row[0], expert)}`;
  };
  const height = `${rows.length * Math.max(4, Math.min(22, Math.floor(260 / rows.length)))}px`;
  const canvas = html("canvas", {
    width: experts,
    height: rows.length,
    role: "img",
    "aria-label": "experts by layer",
    style: { height },
    tip,
  });
  const image = new ImageData(experts, rows.length);
  rows.forEach(([, values], row) =>
    values.forEach(
      (value, expert) => value > 0 && image.data.set([...scale.rgb(value), 255], 4 * (row * experts + expert)),
    ),
  );
  canvas.getContext("2d").putImageData(image, 0, 0);
  const ends = (kind, ...labels) =>
    html(
      "div",
      { class: `ends ${kind}` },
      [...new Set(labels)].map((label) => html("span", {}, label)),
    );
  return html(
    "div",
    { class: "experts" },
    html("i", {}),
    ends("across", "expert 0", `expert ${experts - 1}`),
    ends("down", `layer ${rows[0][0]}`, `layer ${rows.at(-1)[0]}`),
    canvas,
  );
}
