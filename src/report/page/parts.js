// What every section is made of. Text reaches the page only as text nodes, so no name can become markup.

function fill(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key === "style") Object.assign(node.style, value);
    else if (key === "tip") node.tip = value;
    else if (typeof value === "function") node.addEventListener(key, value);
    else node.setAttribute(key, value);
  }
  node.append(...children.flat(2).filter((child) => child || child === 0));
  return node;
}

// An attribute that is a function is a listener; `tip` is a function that gives the tooltip's text.
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function section(id, title, controls, about, ...body) {
  const node = document.getElementById(id);
  const focused = [...node.querySelectorAll(".choices button")].indexOf(document.activeElement);
  node.replaceChildren();
  fill(node, {}, [html("div", { class: "title" }, html("h2", {}, title), controls), html("p", {}, about), ...body]);
  node.querySelectorAll(".choices button")[focused]?.focus();
}

function choices(labels, chosen, choose) {
  const button = (label, index) =>
    html("button", { "aria-pressed": index === chosen, click: () => choose(index) }, label);
  return labels.length > 1 && html("div", { class: "choices" }, labels.map(button));
}

// A heading that starts with ">" is that of a column of numbers.
function table(headings, rows) {
  const align = (column) => (headings[column].startsWith(">") ? { class: "number" } : {});
  const head = html(
    "tr",
    {},
    headings.map((text, column) => html("th", align(column), text.replace(/^>/, ""))),
  );
  const body = rows.map((row) =>
    html(
      "tr",
      {},
      row.map((cell, column) => html("td", align(column), cell)),
    ),
  );
  return html("div", { class: "scroll" }, html("table", {}, html("thead", {}, head), html("tbody", {}, body)));
}

function showTip(event) {
  const tip = document.getElementById("tip");
  const text = event.target.tip?.(event);
  tip.hidden = !text;
  if (!text) return;
  const box = event.target.getBoundingClientRect();
  const x = event.clientX ?? box.right,
    y = event.clientY ?? box.bottom;
  tip.textContent = text;
  tip.style.left = "0";
  tip.style.left = `${Math.max(4, Math.min(x + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${y + 18 + tip.offsetHeight > innerHeight ? y - tip.offsetHeight - 10 : y + 18}px`;
}

// ---- Numbers ----

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const range = (length) => Array.from({ length }, (_, index) => index);

function groupBy(items, keyOf) {
  const found = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (found.has(key)) found.get(key).push(item);
    else found.set(key, [item]);
  }
  return found;
}

const figure = (value) =>
  value && Math.abs(value) < 1e-4 ? value.toExponential(1) : String(Number(value.toPrecision(3)));
const percent = (share) => `${figure(100 * share)}%`;
const count = (value) => value.toLocaleString("en-US");
const counted = (value, one, many) => `${count(value)} ${value === 1 ? one : many}`;

function scaled(value, units) {
  const power = Math.min(units.length - 1, Math.floor(Math.log10(Math.max(value, 1) * 1.0005) / 3));
  return figure(value / 1000 ** power) + units[power];
}

const size = (bytes) => scaled(bytes, [" B", " kB", " MB", " GB", " TB"]);
const amount = (value) => scaled(value, ["", "k", "M", "B", "T"]);

// ---- Colours. Each ramp falls steadily in lightness, so it reads in grey and on either background. ----

const BLUES = [
  [214, 240, 222],
  [126, 203, 196],
  [56, 152, 196],
  [42, 92, 176],
  [62, 52, 150],
];
const REDS = [
  [253, 240, 190],
  [250, 194, 100],
  [238, 128, 58],
  [200, 62, 52],
  [138, 28, 70],
];

// Spreads `values` over a ramp, which spans a ratio of at least `spread`, so that noise does not fill it, and at most
// `reach`, so that the smallest values do not.
function colourScale(ramp, values, { logarithmic = false, spread = 1, reach = Infinity } = {}) {
  const high = most(values),
    low = Math.max(least(values), high / reach);
  const place = logarithmic ? Math.log : (value) => value;
  const margin = Math.sqrt(Math.max(1, (spread * low) / high));
  const start = place(low / margin),
    span = place(high * margin) - start;
  const rgb = (value) => {
    const at = Math.max(0, Math.min(1, span > 0 ? (place(value) - start) / span : 0.5)) * (ramp.length - 1);
    const stop = Math.min(ramp.length - 2, Math.floor(at));
    return ramp[stop].map((channel, i) => Math.round(channel + (at - stop) * (ramp[stop + 1][i] - channel)));
  };
  const style = (value) => {
    const [r, g, b] = rgb(value);
    return { background: `rgb(${r},${g},${b})`, color: 0.3 * r + 0.59 * g + 0.11 * b > 118 ? "#111" : "#fff" };
  };
  const legend = (show) => {
    const between = (share) => (logarithmic ? low * (high / low) ** share : low + (high - low) * share);
    const background = `linear-gradient(90deg,${range(9).map((i) => `rgb(${rgb(between(i / 8))})`)})`;
    const swatch = html("i", { class: "swatch ramp", style: { background } });
    return values.length > 0 && html("span", {}, low > least(values) && "≤ ", show(low), swatch, show(high));
  };
  return { rgb, style, legend };
}

const legendEntry = (text, style = {}) => html("span", {}, html("i", { class: "swatch", style }), text);
