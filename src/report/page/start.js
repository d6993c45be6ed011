// Draws the page.

function draw(model) {
  const parts = [drawComparison, drawHeading, drawMaps, drawDepth, drawBytes, drawCurve, drawExperts, drawMatrices];
  for (const part of [...parts, drawCommand]) part(model);
}

for (const group of report.models.flatMap((model) => model.groups)) group.order = report.roles.indexOf(group.role);
for (const event of ["pointermove", "pointerleave", "focusin"])
  document.documentElement.addEventListener(event, showTip);
addEventListener("scroll", () => (document.getElementById("tip").hidden = true));
addEventListener("resize", () =>
  change({}, (model) => [drawMaps, drawDepth, drawCurve].forEach((part) => part(model))),
);
change({});
