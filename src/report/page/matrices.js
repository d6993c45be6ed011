// The list of matrices.

const LISTED = 12;

// Where each expert has an error of its own it is listed alone; otherwise a block's experts share a line.
function listMatrices(groups, measure) {
  return groups
    .filter((g) => g.matrix && !g.dropped)
    .flatMap((group) => {
      if (!group.errors || !group.experts) {
        const name = group.count > 1 ? `${group.name} (${count(group.count)})` : group.name;
        return { group, name, bytes: group.bytes, value: measure?.of([group]) };
      }
      const star = group.name.lastIndexOf(".*."),
        start = group.name.slice(0, star + 1),
        end = group.name.slice(star + 2);
      return group.experts.map((expert, i) => ({
        group,
        name: start + expert + end,
        bytes: group.bytes / group.count,
        value: group.errors[i],
      }));
    });
}

function drawMatrices(model) {
  const measure = errorMeasure(model),
    planned = model.groups.some((g) => g.reason);
  const all = listMatrices(state.picked?.groups ?? model.groups, measure);
  all.sort((a, b) => (measure ? (b.value ?? -1) - (a.value ?? -1) : b.bytes - a.bytes));
  const headings = [
    "matrix",
    "scheme",
    planned && "decided by",
    ">size",
    ">bits",
    measure && `>${measure === WEIGHT_ERROR ? measure.name : "predicted damage"}`,
  ];
  const row = ({ group, name, bytes, value }) =>
    [
      html("span", { class: "name" }, name),
      group.scheme,
      group.reason,
      size(bytes),
      BITS.show(BITS.of([group])),
      value == null ? "not measured" : measure.show(value),
    ].filter((_, column) => headings[column]);
  const list = html("div", {});
  const update = (limit) => {
    const found = all.filter(({ name, group }) => `${name} ${group.scheme}`.includes(state.search));
    const more = html(
      "div",
      { class: "choices more" },
      html("button", { click: () => update(limit + 100) }, `more of ${count(found.length)}`),
    );
    list.replaceChildren(
      table(headings.filter(Boolean), found.slice(0, limit).map(row)),
      found.length > limit ? more : "",
    );
  };
  const search = html("input", {
    type: "search",
    placeholder: "name or scheme",
    "aria-label": "Find matrices",
    value: state.search,
    input: () => change({ search: search.value.trim() }, () => update(LISTED)),
  });
  const everything =
    state.picked && html("button", { click: () => change({ picked: null }, drawMatrices) }, "show all");
  section(
    "matrices",
    state.picked ? `Matrices: ${state.picked.title}` : "Matrices",
    html("div", { class: "choices" }, everything, search),
    measure ? "The worst first." : "The largest first.",
    list,
  );
  update(LISTED);
}
