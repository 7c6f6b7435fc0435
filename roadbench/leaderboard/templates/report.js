
"use strict";
// Method and tile names are user input: insert them only through textContent.
const COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"];
const LAYERS = ["truth", "missed", "proposal", "false", "missed-junction", "false-junction"]; // Bottom to top.
// Chart lengths are in viewBox units.
const CHART_WIDTH = 520;
const SCATTER = { left: 50, width: 450, bottom: 180, height: 170, legendTop: 214, legendRowHeight: 16, labelLength: 70 };
const STRIPS = { left: 150, width: 355, rowHeight: 34, boxHeight: 24, jitterHeight: 18, labelLength: 22 };
const SCORE_AXIS_STEP_COUNT = 20; // The limits of the score axis are multiples of 1 / 20.
const GOLDEN_RATIO_FRACTION = 0.618; // Its multiples modulo 1 are evenly spaced, which gives deterministic jitter.

const getColor = (index) => COLORS[index % COLORS.length];
const formatPercent = (score) => (score === null ? "undefined" : (100 * score).toFixed(1));
const truncateText = (text, maxLength) => (text.length > maxLength ? text.slice(0, maxLength - 1) + "…" : text);

function appendElement(parent, tag, attributes = {}, text = "") {
  const isSvg = tag === "svg" || parent instanceof SVGElement;
  const element = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

/** Sort by the column of `header`, reversing on each click. Numeric columns other than the rank start descending. */
function sortTable(header) {
  const columnIndex = header.cellIndex, body = header.closest("table").tBodies[0];
  const previousOrder = header.getAttribute("aria-sort"), isNumeric = header.matches(".number");
  const isDescending = previousOrder ? previousOrder === "ascending" : isNumeric && columnIndex > 0;
  const sign = isDescending ? -1 : 1;
  for (const cell of header.parentNode.cells) cell.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
  body.append(...[...body.rows].sort((rowA, rowB) => {
    const [a, b] = [rowA.cells[columnIndex], rowB.cells[columnIndex]];
    if (!isNumeric) return sign * a.textContent.localeCompare(b.textContent);
    // Cells without a number sort last in both directions.
    return ("number" in b.dataset) - ("number" in a.dataset) || sign * (a.dataset.number - b.dataset.number) || 0;
  }));
}

/** Plot each method's score and interval against its cost. */
function drawScatterPlot(svg, methods, scoreName, costName) {
  svg.replaceChildren();
  const points = methods
    .map(({ name, costs, scores }, index) => ({ name, fill: getColor(index), cost: costs[costName], ...scores[scoreName] }))
    .filter((point) => point.cost !== null && point.mean !== null);
  const height = points.length ? SCATTER.legendTop + 1 + SCATTER.legendRowHeight * points.length : 30;
  svg.setAttribute("viewBox", `0 0 ${CHART_WIDTH} ${height}`);
  if (!points.length) return appendElement(svg, "text", { y: 18 }, "No row has this cost.");

  const highest = Math.max(...points.map((point) => point.high)), lowest = Math.min(...points.map((point) => point.low));
  const maxScore = Math.min(Math.ceil(SCORE_AXIS_STEP_COUNT * highest + 0.01) / SCORE_AXIS_STEP_COUNT, 1);
  const minScore = Math.max(Math.floor(SCORE_AXIS_STEP_COUNT * lowest - 0.01) / SCORE_AXIS_STEP_COUNT, 0);
  const maxCost = 1.1 * Math.max(...points.map((point) => point.cost)) || 1;
  const scaleX = (cost) => SCATTER.left + (SCATTER.width * cost) / maxCost;
  const scaleY = (score) => SCATTER.bottom - (SCATTER.height * (score - minScore)) / (maxScore - minScore);

  const magnitude = 10 ** Math.floor(Math.log10(maxCost / 2));
  const costStep = magnitude * (maxCost / magnitude > 10 ? 4 : maxCost / magnitude > 5 ? 2 : 1);
  for (let cost = 0; cost <= maxCost; cost += costStep) {
    const label = cost.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
    appendElement(svg, "text", { x: scaleX(cost), y: SCATTER.bottom + 17, "text-anchor": "middle" }, label);
  }
  const scoreStep = maxScore - minScore > 0.4 ? 0.1 : 0.05;
  for (let score = minScore; score < maxScore + 0.01; score += scoreStep) {
    const y = scaleY(score);
    appendElement(svg, "path", { d: `M${SCATTER.left - 6} ${y}H${CHART_WIDTH - 10}`, class: "grid" });
    appendElement(svg, "text", { x: SCATTER.left - 12, y: y + 4, "text-anchor": "end" }, Math.round(100 * score));
  }
  points.forEach(({ name, fill, cost, mean, low, high }, index) => {
    const x = scaleX(cost), legendY = SCATTER.legendTop + SCATTER.legendRowHeight * index;
    appendElement(svg, "path", { d: `M${x} ${scaleY(low)}V${scaleY(high)}`, stroke: fill, "stroke-width": 2, opacity: 0.6 });
    const marker = appendElement(svg, "circle", { cx: x, cy: scaleY(mean), r: 5, fill, class: "point" });
    appendElement(marker, "title", {}, `${name}: ${formatPercent(mean)} [${formatPercent(low)}, ${formatPercent(high)}]`);
    appendElement(svg, "circle", { cx: SCATTER.left, cy: legendY, r: 4, fill });
    appendElement(svg, "text", { x: SCATTER.left + 10, y: legendY + 4 }, truncateText(name, SCATTER.labelLength));
  });
}

/** Plot one row per method, with a dot per tile and a box at the quartiles. */
function drawStripPlot(svg, { methods, tileIds }, scoreName) {
  svg.replaceChildren();
  const height = STRIPS.rowHeight * methods.length, scaleX = (score) => STRIPS.left + STRIPS.width * score;
  svg.setAttribute("viewBox", `0 0 ${CHART_WIDTH} ${height + 20}`);
  for (const score of [0, 0.25, 0.5, 0.75, 1]) {
    appendElement(svg, "path", { d: `M${scaleX(score)} 0V${height}`, class: "grid" });
    appendElement(svg, "text", { x: scaleX(score), y: height + 15, "text-anchor": "middle" }, 100 * score);
  }
  methods.forEach(({ name, tileScores }, methodIndex) => {
    const y = STRIPS.rowHeight * (methodIndex + 0.5), scores = tileScores[scoreName], fill = getColor(methodIndex);
    const labelAttributes = { x: STRIPS.left - 10, y: y + 4, "text-anchor": "end" };
    appendElement(appendElement(svg, "text", labelAttributes, truncateText(name, STRIPS.labelLength)), "title", {}, name);
    scores.forEach((score, tileIndex) => {
      if (score === null) return;
      const cy = y - STRIPS.jitterHeight / 2 + STRIPS.jitterHeight * ((tileIndex * GOLDEN_RATIO_FRACTION) % 1);
      const marker = appendElement(svg, "circle", { cx: scaleX(score), cy, r: 2.6, fill, opacity: 0.55 });
      appendElement(marker, "title", {}, `${tileIds[tileIndex]}: ${formatPercent(score)}`);
    });
    const sorted = scores.filter((score) => score !== null).sort((a, b) => a - b);
    if (!sorted.length) return;
    const [low, median, high] = [0.25, 0.5, 0.75].map((q) => scaleX(sorted[Math.round(q * (sorted.length - 1))]));
    const top = y - STRIPS.boxHeight / 2;
    const d = `M${low} ${top}H${high}v${STRIPS.boxHeight}H${low}zM${median} ${top}v${STRIPS.boxHeight}`;
    appendElement(svg, "path", { d, fill: "none", stroke: "#1c2330" });
  });
}

/** Draw one figure per method for the selected tile. Enlarged figures stay enlarged. */
function drawTile(viewer, { methods, tileViews, scoreTitles }) {
  const view = tileViews[viewer.querySelector(".tile").selectedIndex], gallery = viewer.querySelector(".figures");
  const isVisible = (layer) => viewer.querySelector(`input[value=${layer.split("-")[0]}]`).checked;
  const wasLarge = [...gallery.children].map((figure) => figure.matches(".large"));
  const [[, scoreTitle]] = scoreTitles, [, , width, height] = view.viewBox;
  gallery.replaceChildren();
  view.overlays.forEach((overlay, methodIndex) => {
    if (!overlay) return;
    const figure = appendElement(gallery, "figure", wasLarge[gallery.children.length] ? { class: "large" } : {});
    figure.addEventListener("click", () => figure.classList.toggle("large"));
    const svg = appendElement(figure, "svg", { viewBox: view.viewBox.join(" "), role: "img" });
    if (view.image) {
      appendElement(svg, "image", { href: `data:image/jpeg;base64,${view.image}`, width, height, preserveAspectRatio: "none" });
    }
    for (const layer of LAYERS.filter(isVisible)) {
      appendElement(svg, "path", { d: overlay[layer] ?? view.truth, class: layer.replace("-", " ") });
    }
    appendElement(figure, "figcaption", {}, `${methods[methodIndex].name}: ${scoreTitle} ${formatPercent(overlay.score)}`);
  });
}

function initializeViewer(viewer, chart) {
  const tileSelect = viewer.querySelector(".tile"), tileCount = chart.tileViews.length;
  if (!tileCount) {
    const note = "The tile viewer requires the runs' graph files, which are not included.";
    return viewer.replaceChildren(appendElement(viewer, "p", { class: "note" }, note));
  }
  chart.tileViews.forEach((view, index) => appendElement(tileSelect, "option", {}, `${index + 1}. ${view.tileId}`));
  for (const [selector, step] of [[".previous", tileCount - 1], [".next", 1]]) {
    viewer.querySelector(selector).addEventListener("click", () => {
      tileSelect.selectedIndex = (tileSelect.selectedIndex + step) % tileCount;
      drawTile(viewer, chart);
    });
  }
  viewer.addEventListener("change", () => drawTile(viewer, chart));
  drawTile(viewer, chart);
}

function initializeCharts(panel, chart) {
  const scoreSelect = panel.querySelector(".score"), costSelect = panel.querySelector(".cost");
  for (const [name, title] of chart.scoreTitles) appendElement(scoreSelect, "option", { value: name }, title);
  if (chart.omittedRowCount) {
    panel.querySelector(".omitted-rows").textContent = `The last ${chart.omittedRowCount} rows are not drawn.`;
  }
  const drawCharts = () => {
    drawScatterPlot(panel.querySelector(".scatter"), chart.methods, scoreSelect.value, costSelect.value);
    drawStripPlot(panel.querySelector(".strips"), chart, scoreSelect.value);
  };
  panel.addEventListener("change", drawCharts);
  if (chart.scoreTitles.length) drawCharts();
}

for (const header of document.querySelectorAll("th")) header.addEventListener("click", () => sortTable(header));
for (const dataScript of document.querySelectorAll("section > script")) {
  const chart = JSON.parse(dataScript.textContent), section = dataScript.parentNode;
  initializeCharts(section.querySelector(".charts"), chart);
  initializeViewer(section.querySelector(".viewer"), chart);
}
