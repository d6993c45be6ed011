// The page's sections, drawn from the one JSON value that docs/reference/report.md describes.

const report = JSON.parse(document.getElementById("data").textContent);
const fewKinds = new Set(report.models[0].groups.filter((g) => g.matrix && g.layer >= 0).map((g) => g.kind)).size <= 10;
const several = report.models.length > 1;
const state = { model: 0, byKind: fewKinds, expertView: 0, picked: null, search: "" };

function change(changes, redraw = draw) {
  Object.assign(state, changes);
  redraw(report.models[state.model]);
}

function errorMeasure(model) {
  if (model.groups.some((g) => g.errors)) return WEIGHT_ERROR;
  return report.prediction ? damageMeasure(model) : null;
}

const heldOut = report.held_out ?? report.command !== "eval";

const widthOf = (id) => Math.max(320, document.getElementById(id).clientWidth - 38);

function drawHeading(model) {
  const quality = model.quality ?? {},
    error = WEIGHT_ERROR.of(model.groups.filter((g) => g.matrix));
  const figures = [
    ["weight files", model.file_bytes, size],
    ["bits a weight", model.bits_per_weight, (bits) => bits.toFixed(3)],
    ["parameters", model.parameters, amount],
    [
      `of the source's ${size(report.source_bytes ?? 0)}`,
      report.source_bytes && model.file_bytes / report.source_bytes,
      percent,
    ],
    ["weight error", error, percent],
    ["KL, nats a token", quality.kl, figure],
    ["same likeliest token", quality.top1, percent],
    [
      `perplexity${quality.source_perplexity ? `, from ${quality.source_perplexity.toFixed(2)}` : ""}`,
      quality.perplexity,
      (value) => value.toFixed(2),
    ],
  ].filter(([, value]) => value != null);
  const about = [
    `bitmill ${report.command}`,
    model.format,
    model.rounding && `rounding: ${model.rounding}`,
    report.source && `against ${report.source}`,
    quality.tokens &&
      `scored on ${count(quality.tokens)} tokens${heldOut ? " held out of the calibration text" : ""}`,
    quality.weights_only && "runtimes also quantize its activations or KV cache, which these figures leave out",
  ];
  document.title = `${(several && report.source) || model.name}: bitmill ${report.command}`;
  const heading = document.getElementById("heading");
  heading.replaceChildren();
  fill(heading, {}, [
    html("h1", {}, several && report.source ? `${report.source}: ${model.name}` : model.name),
    html("p", {}, about.filter(Boolean).join(" · ")),
    html(
      "dl",
      { class: "figures" },
      figures.map(([label, value, show]) => html("div", {}, html("dt", {}, label), html("dd", {}, show(value)))),
    ),
  ]);
}

function drawComparison(model) {
  if (!several) return;
  const columns = [
    [">weight files", (m) => m.file_bytes, size],
    [">bits a weight", (m) => m.bits_per_weight, (bits) => bits.toFixed(2)],
    [">KL", (m) => m.quality?.kl, figure],
    [">standard error", (m) => m.quality?.kl_standard_error, (error) => String(Number(error.toPrecision(2)))],
    [">same likeliest token", (m) => m.quality?.top1, percent],
    [">perplexity", (m) => m.quality?.perplexity, (value) => value.toFixed(2)],
    [">weight error", (m) => WEIGHT_ERROR.of(m.groups.filter((g) => g.matrix)), percent],
  ].filter(([, of]) => report.models.some((m) => of(m) != null));
  const rows = report.models.map((m, index) => [
    html(
      "div",
      { class: "choices" },
      html("button", { "aria-pressed": m === model, click: () => change({ model: index, picked: null }) }, m.name),
    ),
    ...columns.map(([, of, show]) => (of(m) == null ? "" : show(of(m)))),
  ]);
  const quality = model.quality ?? {};
  const about = [
    quality.kl != null && "KL is in nats a token; lower is better.",
    quality.source_perplexity && `The source's perplexity is ${quality.source_perplexity.toFixed(2)}.`,
    "Choose a model to see it below.",
  ];
  const headings = ["model", ...columns.map(([heading]) => heading)];
  section("comparison", "Side by side", null, about.filter(Boolean).join(" "), table(headings, rows));
}

function drawMaps(model) {
  const measure = errorMeasure(model);
  const pick = (title, groups) => {
    change({ picked: { title, groups }, search: "" }, drawMatrices);
    document.getElementById("matrices").scrollIntoView({ block: "nearest" });
  };
  const view = { measures: [BITS, measure].filter(Boolean), byKind: state.byKind, pick };
  const rows = choices(["by role", "by matrix"], Number(state.byKind), (index) =>
    change({ byKind: index > 0 }, drawMaps),
  );
  section(
    "bits",
    "Bits by layer",
    rows,
    "Stored bits a weight, scales included. Choose a cell to list its matrices.",
    heatMap(model, BITS, view),
  );
  if (measure === WEIGHT_ERROR)
    section(
      "error",
      "Weight error, measured",
      null,
      "The norm of the decoded weights' difference from the source's, in percent of the source's. It says how far the weights moved, not how much that matters.",
      heatMap(model, measure, view),
    );
  else if (measure)
    section(
      "error",
      "Damage, predicted",
      null,
      `Each cell's share in percent. ${report.prediction.basis}`,
      heatMap(model, measure, view),
    );
  else section("error", "Error", null, "No data: error is measured against the source. Pass --source MODEL.");
}

function drawDepth(model) {
  if (!model.layer_errors?.length) return;
  const about = "The residual stream's relative error against the source's, as a root mean square over tokens.";
  section("depth", "Error after each layer, measured", null, about);
  document.getElementById("depth").append(
    chart({
      width: widthOf("depth"),
      height: 200,
      x: { title: "layer", show: String, whole: true },
      y: { title: "error", show: percent, fromZero: true },
      line: model.layer_errors.map((y, x) => ({ x, y })),
    }),
  );
}

function drawBytes(model) {
  const stored = model.groups.filter((g) => !g.dropped),
    bytesOf = (groups) => sum(groups, (g) => g.bytes);
  const byWidth = (groups) => [...groupBy(groups, (g) => g.scheme)].sort((a, b) => BITS.of(a[1]) - BITS.of(b[1]));
  const schemes = byWidth(stored.filter((g) => g.parameters));
  const packed = schemes.filter(([, groups]) => !BITS.isPlain(BITS.of(groups))).map(([scheme]) => scheme);
  const scale = colourScale(BLUES, [0.6, packed.length + 0.1]);
  const styleOf = (scheme) => (packed.includes(scheme) ? scale.style(packed.indexOf(scheme) + 1) : {});
  const roles = [...groupBy(stored, (g) => g.role)].sort((a, b) => bytesOf(b[1]) - bytesOf(a[1]));
  const piece = ([scheme, groups]) =>
    html("span", {
      style: { ...styleOf(scheme), width: `${(100 * bytesOf(groups)) / bytesOf(roles[0][1])}%` },
      tip: () => `${scheme}\n${size(bytesOf(groups))}`,
    });
  const share = (bytes) => `${((100 * bytes) / model.file_bytes).toFixed(1)}%`;
  const rows = roles.map(([role, groups]) => [
    role,
    html("div", { class: "bar" }, byWidth(groups).map(piece)),
    size(bytesOf(groups)),
    share(bytesOf(groups)),
    bytesOf(groups) ? BITS.show(BITS.of(groups)) : "",
  ]);
  const rest = model.file_bytes - bytesOf(stored),
    dropped = [...new Set(model.groups.filter((g) => g.dropped).map((g) => g.role))];
  if (rest > 0) rows.push(["headers etc.", "", size(rest), share(rest), ""]);
  section(
    "bytes",
    "Where the bytes go",
    null,
    `${count(model.file_bytes)} bytes in all.${dropped.length ? ` Left out: tensors of ${dropped.join(", ")}.` : ""}`,
    table(["role", "", ">size", ">share", ">bits"], rows),
    html(
      "div",
      { class: "legend" },
      schemes.map(([scheme]) => legendEntry(scheme, styleOf(scheme))),
    ),
  );
}

function drawCurve(model) {
  const title = "Size against damage",
    prediction = report.prediction;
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
  } else if (!prediction && scored.length) {
    about = `Measured on the text.${scored.length > 1 ? "" : " With more models, they stand here side by side."}`;
    unit = report.source ? "KL, nats a token" : "perplexity";
    points = {
      marks: scored.map((m) => ({
        x: m.file_bytes,
        y: m.quality.kl ?? m.quality.perplexity,
        name: m.name,
        here: m === model,
      })),
    };
  }
  const lack = prediction ? "this format and these options leave no other size to choose" : "scores need --text FILE";
  section("curve", title, null, about ?? `No data: ${lack}.`);
  if (points)
    document.getElementById("curve").append(
      chart({
        width: widthOf("curve"),
        height: Math.max(230, Math.min(400, document.querySelector("#bytes table").offsetHeight)),
        ...points,
        x: { title: "weight files", show: size },
        y: { title: unit, show: figure, logarithmic: true, fromZero: true },
      }),
    );
}

function drawCommand() {
  section(
    "command",
    "Reproduce it",
    null,
    `With bitmill ${report.version}. Local models and files stand under their names alone, without their paths.`,
    html("pre", {}, report.reproduce),
  );
}
