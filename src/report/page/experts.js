// The section on routed experts.

function expertUse(model) {
  const rows = (model.expert_tokens ?? [])
    .map((tokens, layer) => [layer, tokens])
    .filter(([, tokens]) => tokens.some((n) => n > 0));
  if (!rows.length) return null;
  const shares = new Map(
    rows.map(([layer, tokens]) => {
      const even = sum(tokens, (n) => n) / tokens.length;
      return [layer, tokens.map((n) => n / even)];
    }),
  );
  const all = [...shares.values()].flat(),
    idle = all.filter((share) => !share).length;
  const scale = colourScale(BLUES, all.filter(Boolean), { logarithmic: true, spread: 2, reach: 16 });
  const times = (share) => `${figure(share)}×`;
  return {
    name: "use",
    about:
      `Tokens routed to each expert on the ${report.command === "eval" ? "scored" : "calibration"} text, against an even share. ` +
      `The busiest got ${times(most(all))} that, and ${idle ? `${count(idle)} of ${count(all.length)} got none` : "none was idle"}.`,
    body: () => [
      expertMap(
        [...shares],
        scale,
        (layer, expert) =>
          `${counted(model.expert_tokens[layer][expert], "token", "tokens")}, ${times(shares.get(layer)[expert])} an even share`,
      ),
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
  const values = [...worst.values()].flat().filter(Boolean),
    scale = WEIGHT_ERROR.scale(values);
  return (
    values.length > 0 && {
      name: "error",
      about: "The largest weight error among each expert's matrices.",
      body: () => [
        expertMap([...worst], scale, (layer, expert) => `${percent(worst.get(layer)[expert])} weight error`),
        html("div", { class: "legend" }, scale.legend(percent)),
      ],
    }
  );
}

function drawExperts(model) {
  const use = expertUse(model),
    views = [use, expertErrors(model)].filter(Boolean);
  const chosen = Math.min(state.expertView, views.length - 1),
    view = views[chosen];
  const lack = !model.groups.some((g) => g.experts)
    ? "No data: this model has no routed experts."
    : "No data on use: that takes statistics from a forward pass. Pass --stats FILE, from bitmill calibrate.";
  section(
    "experts",
    "Expert use",
    choices(
      views.map((v) => v.name),
      chosen,
      (index) => change({ expertView: index }, drawExperts),
    ),
    [!use && lack, view?.about].filter(Boolean).join(" "),
    view?.body(),
  );
}
