// The page's sections, drawn from the one JSON value that docs/report.md describes.

const report = JSON.parse(document.getElementById("data").textContent);
const fewKinds = new Set(report.models[0].groups.filter((g) => g.matrix && g.layer >= 0).map((g) => g.kind)).size <= 10;
const state = { model: 0, byKind: fewKinds, expertView: 0, picked: null, search: "" };
const LISTED = 12;

function change(changes, redraw = draw) {
  Object.assign(state, changes);
  redraw(report.models[state.model]);
}

function errorMeasure(model) {
  if (model.groups.some((g) => g.errors)) return WEIGHT_ERROR;
  return report.prediction ? damageMeasure(model) : null;
}

const widthOf = (id) => Math.max(320, document.getElementById(id).clientWidth - 38);

function drawHeading(model) {
  const quality = model.quality ?? {}, error = WEIGHT_ERROR.of(model.groups.filter((g) => g.matrix));
  const figures = [
    ["weight files", model.file_bytes, size],
    ["bits a weight", model.bits_per_weight, (bits) => bits.toFixed(3)],
    ["parameters", model.parameters, amount],
    [`of the source's ${size(report.source_bytes ?? 0)}`, report.source_bytes && model.file_bytes / report.source_bytes, percent],
    ["weight error", error, percent],
    ["KL, nats a token", quality.kl, figure],
    ["same likeliest token", quality.top1, percent],
    [`perplexity${quality.source_perplexity ? `, from ${quality.source_perplexity.toFixed(2)}` : ""}`, quality.perplexity, (value) => value.toFixed(2)],
  ].filter(([, value]) => value != null);
  const about = [
    `bitmill ${report.command}`,
    model.format,
    model.rounding && `rounding: ${model.rounding}`,
    report.source && `against ${report.source}`,
    quality.tokens && `scored on ${count(quality.tokens)} tokens${report.command === "eval" ? "" : " held out of the calibration text"}`,
    quality.weights_only && "runtimes also quantize its activations or KV cache, which is not simulated",
  ];
  document.title = `${model.name}: bitmill ${report.command}`;
  const heading = document.getElementById("heading");
  heading.replaceChildren();
  fill(heading, {}, [
    choices(report.models.map((m) => m.name), state.model, (index) => change({ model: index, picked: null })),
    html("h1", {}, model.name),
    html("p", {}, about.filter(Boolean).join(" · ")),
    html("dl", { class: "figures" }, figures.map(([label, value, show]) => html("div", {}, html("dt", {}, label), html("dd", {}, show(value))))),
  ]);
}

function drawMaps(model) {
  const measure = errorMeasure(model);
  const pick = (title, groups) => {
    change({ picked: { title, groups }, search: "" }, drawMatrices);
    document.getElementById("matrices").scrollIntoView({ block: "nearest" });
  };
  const view = { measures: [BITS, measure].filter(Boolean), byKind: state.byKind, pick };
  const rows = choices(["by role", "by matrix"], Number(state.byKind), (index) => change({ byKind: index > 0 }, drawMaps));
  section("bits", "Bits by layer", rows, "Stored bits a weight, scales included. Choose a cell to list its matrices.", heatMap(model, BITS, view));
  if (measure === WEIGHT_ERROR)
    section("error", "Weight error, measured", null,
      "The norm of the decoded weights' difference from the source's, in percent of the source's. It says how far the weights moved, not how much that matters.",
      heatMap(model, measure, view));
  else if (measure)
    section("error", "Damage, predicted", null, `Each cell's share in percent. ${report.prediction.basis}`, heatMap(model, measure, view));
  else
    section("error", "Error", null, "No data: error is measured against the source. Pass --source MODEL.");
}

function drawDepth(model) {
  if (!model.layer_errors?.length) return;
  const about = "The residual stream's relative error against the source's, as a root mean square over tokens.";
  section("depth", "Error after each layer, measured", null, about);
  document.getElementById("depth").append(chart({
    width: widthOf("depth"), height: 200,
    x: { title: "layer", show: String, whole: true },
    y: { title: "error", show: percent, fromZero: true },
    line: model.layer_errors.map((y, x) => ({ x, y })).filter((p) => p.y !== null),
  }));
}

function drawBytes(model) {
  const stored = model.groups.filter((g) => !g.dropped), bytesOf = (groups) => sum(groups, (g) => g.bytes);
  const byWidth = (groups) => [...groupBy(groups, (g) => g.scheme)].sort((a, b) => BITS.of(a[1]) - BITS.of(b[1]));
  const schemes = byWidth(stored.filter((g) => g.parameters));
  const packed = schemes.filter(([, groups]) => !BITS.isPlain(BITS.of(groups))).map(([scheme]) => scheme);
  const scale = colourScale(BLUES, [0.6, packed.length + 0.1]);
  const styleOf = (scheme) => (packed.includes(scheme) ? scale.style(packed.indexOf(scheme) + 1) : {});
  const roles = [...groupBy(stored, (g) => g.role)].sort((a, b) => bytesOf(b[1]) - bytesOf(a[1]));
  const piece = ([scheme, groups]) => html("span", {
    style: { ...styleOf(scheme), width: `${(100 * bytesOf(groups)) / bytesOf(roles[0][1])}%` },
    tip: () => `${scheme}\n${size(bytesOf(groups))}`,
  });
  const share = (bytes) => `${((100 * bytes) / model.file_bytes).toFixed(1)}%`;
  const rows = roles.map(([role, groups]) => [
    role, html("div", { class: "bar" }, byWidth(groups).map(piece)), size(bytesOf(groups)), share(bytesOf(groups)),
    bytesOf(groups) ? BITS.show(BITS.of(groups)) : "",
  ]);
  const rest = model.file_bytes - bytesOf(stored), dropped = [...new Set(model.groups.filter((g) => g.dropped).map((g) => g.role))];
  if (rest > 0) rows.push(["headers etc.", "", size(rest), share(rest), ""]);
  section("bytes", "Where the bytes go", null,
    `${count(model.file_bytes)} bytes in all.${dropped.length ? ` Left out: tensors of ${dropped.join(", ")}.` : ""}`,
    table(["role", "", ">size", ">share", ">bits"], rows),
    html("div", { class: "legend" }, schemes.map(([scheme]) => legendEntry(scheme, styleOf(scheme)))));
}

function drawCurve(model) {
  const title = "Size against damage", prediction = report.prediction;
  const scored = report.models.filter((m) => m.quality?.[report.source ? "kl" : "perplexity"] != null);
  let about, points, unit;
  if (prediction?.curve.length) {
    about = `The least predicted damage at each size, within this format and these options. ${prediction.basis}`;
    unit = prediction.unit;
    const faint = Math.min(prediction.curve[0][1] / 1000, prediction.damage / 10); // the tail would flatten the rest
    points = {
      line: prediction.curve.filter(([, y], i) => i < 2 || y >= faint).map(([x, y]) => ({ x, y })),
      marks: [{ x: model.file_bytes, y: prediction.damage, name: "this plan", here: true }],
    };
  } else if (report.command === "eval" && scored.length) {
    about = `Measured on the text.${scored.length > 1 ? "" : " Give eval more models to see them side by side."}`;
    unit = report.source ? "KL, nats a token" : "perplexity";
    points = { marks: scored.map((m) => ({ x: m.file_bytes, y: m.quality.kl ?? m.quality.perplexity, name: m.name, here: m === model })) };
  }
  section("curve", title, null, about ?? "No data: this format and these options leave no other size to choose.");
  if (points)
    document.getElementById("curve").append(chart({
      width: widthOf("curve"), height: Math.max(230, Math.min(400, document.querySelector("#bytes table").offsetHeight)), ...points,
      x: { title: "weight files", show: size },
      y: { title: unit, show: figure, logarithmic: true, fromZero: true },
    }));
}

function expertUse(model) {
  const rows = (model.expert_tokens ?? []).map((tokens, layer) => [layer, tokens]).filter(([, tokens]) => tokens.some((n) => n > 0));
  if (!rows.length) return null;
  const shares = new Map(rows.map(([layer, tokens]) => {
    const even = sum(tokens, (n) => n) / tokens.length;
    return [layer, tokens.map((n) => n / even)];
  }));
  const all = [...shares.values()].flat(), idle = all.filter((share) => !share).length;
  const scale = colourScale(BLUES, all.filter(Boolean), { logarithmic: true, spread: 2, reach: 50 });
  const times = (share) => `${figure(share)}×`;
  return {
    name: "use",
    about: `Tokens routed to each expert on the ${report.command === "eval" ? "scored" : "calibration"} text, against an even share. ` +
      `The busiest got ${times(most(all))} that, and ${count(idle)} of ${count(all.length)} got none.`,
    body: () => [
      expertMap([...shares], scale, (layer, expert) =>
        `${counted(model.expert_tokens[layer][expert], "token", "tokens")}, ${times(shares.get(layer)[expert])} an even share`),
      html("div", { class: "legend" }, scale.legend(times), idle > 0 && legendEntry("no token")),
    ],
  };
}

function expertErrors(model) {
  const worst = new Map();
  for (const group of model.groups.filter((g) => g.errors && g.experts && g.layer >= 0)) {
    const errors = worst.get(group.layer) ?? [];
    group.experts.forEach((expert, i) => (errors[expert] = Math.max(errors[expert] ?? 0, group.errors[i])));
    worst.set(group.layer, errors);
  }
  const values = [...worst.values()].flat().filter(Boolean), scale = WEIGHT_ERROR.scale(values);
  return values.length > 0 && {
    name: "error",
    about: "The largest weight error among each expert's matrices.",
    body: () => [
      expertMap([...worst], scale, (layer, expert) => `${percent(worst.get(layer)[expert])} weight error`),
      html("div", { class: "legend" }, scale.legend(percent)),
    ],
  };
}

function drawExperts(model) {
  const use = expertUse(model), views = [use, expertErrors(model)].filter(Boolean);
  const chosen = Math.min(state.expertView, views.length - 1), view = views[chosen];
  const lack = !model.groups.some((g) => g.experts) ? "No data: this model has no routed experts."
    : "No data on use: that takes statistics from a forward pass. Pass --stats FILE, from bitmill calibrate.";
  section("experts", "Expert use", choices(views.map((v) => v.name), chosen, (index) => change({ expertView: index }, drawExperts)),
    [!use && lack, view?.about].filter(Boolean).join(" "), view?.body());
}

// Where each expert has an error of its own it is listed alone; otherwise a block's experts share a line.
function listMatrices(groups, measure) {
  return groups.filter((g) => g.matrix && !g.dropped).flatMap((group) => {
    if (!group.errors || !group.experts) {
      const name = group.count > 1 ? `${group.name} (${count(group.count)})` : group.name;
      return { group, name, bytes: group.bytes, value: measure?.of([group]) };
    }
    const star = group.name.lastIndexOf(".*."), start = group.name.slice(0, star + 1), end = group.name.slice(star + 2);
    return group.experts.map((expert, i) => ({ group, name: start + expert + end, bytes: group.bytes / group.count, value: group.errors[i] }));
  });
}

function drawMatrices(model) {
  const measure = errorMeasure(model), planned = model.groups.some((g) => g.reason);
  const all = listMatrices(state.picked?.groups ?? model.groups, measure);
  all.sort((a, b) => (measure ? (b.value ?? -1) - (a.value ?? -1) : b.bytes - a.bytes));
  const headings = ["matrix", "scheme", planned && "decided by", ">size", ">bits", measure && `>${measure === WEIGHT_ERROR ? measure.name : "predicted damage"}`];
  const row = ({ group, name, bytes, value }) => [
    html("span", { class: "name" }, name), group.scheme, group.reason, size(bytes), BITS.show(BITS.of([group])),
    value == null ? "not measured" : measure.show(value),
  ].filter((_, column) => headings[column]);
  const list = html("div", {});
  const update = (limit) => {
    const found = all.filter(({ name, group }) => `${name} ${group.scheme}`.includes(state.search));
    const more = html("div", { class: "choices more" }, html("button", { click: () => update(limit + 100) }, `more of ${count(found.length)}`));
    list.replaceChildren(table(headings.filter(Boolean), found.slice(0, limit).map(row)), found.length > limit ? more : "");
  };
  const search = html("input", {
    type: "search", placeholder: "name or scheme", "aria-label": "Find matrices", value: state.search,
    input: () => change({ search: search.value.trim() }, () => update(LISTED)),
  });
  const everything = state.picked && html("button", { click: () => change({ picked: null }, drawMatrices) }, "show all");
  section("matrices", state.picked ? `Matrices: ${state.picked.title}` : "Matrices", html("div", { class: "choices" }, everything, search),
    measure ? "The worst first." : "The largest first.", list);
  update(LISTED);
}

function drawCommand() {
  section("command", "Reproduce it", null,
    `With bitmill ${report.version}. Local models and files stand under their names alone, without their paths.`, html("pre", {}, report.reproduce));
}

function draw(model) {
  for (const part of [drawHeading, drawMaps, drawDepth, drawBytes, drawCurve, drawExperts, drawMatrices, drawCommand]) part(model);
}

for (const group of report.models.flatMap((model) => model.groups)) group.order = report.roles.indexOf(group.role);
for (const event of ["pointermove", "pointerleave", "focusin"]) document.documentElement.addEventListener(event, showTip);
addEventListener("scroll", () => (document.getElementById("tip").hidden = true));
addEventListener("resize", () => change({}, (model) => [drawMaps, drawDepth, drawCurve].forEach((part) => part(model))));
change({});
