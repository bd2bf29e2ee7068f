"use strict";
// Names come from users' files, so they reach the page only as text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const PAGE_SIZE = 40;
const filters = {
  outcome: (result) => result.cause ?? "success",
  goal: (result) => result.goal,
  scene: (result) => result.scene,
};
let matching = [];

function shape(parent, tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return parent.appendChild(element);
}

function drawPath(figure, trace) {
  const plan = data.plans[trace.plan];
  const [x, y, width, height] = plan?.bounds ?? [0, 0, 1, 1];
  const svg = shape(figure, "svg", { viewBox: [x, y, width, height].join(" "), role: "img" });
  if (!plan) return;
  const r = Math.max(width, height) / 50;
  shape(svg, "image", { href: "data:image/png;base64," + plan.png, x, y, width, height });
  for (const [gx, gy] of trace.goals) {
    shape(svg, "rect", { class: "goal", x: gx - r, y: gy - r, width: 2 * r, height: 2 * r });
  }
  shape(svg, "polyline", { points: trace.path.join(" ") });
  for (const [name, [cx, cy]] of [["start", trace.path[0]], ["end", trace.path.at(-1)]]) {
    shape(svg, "circle", { class: name, cx, cy, r });
  }
}

function card({ result, trace }) {
  const figure = document.createElement("figure");
  figure.classList.toggle("success", result.success > 0);
  drawPath(figure, trace);
  const numbers = result.spl === null ? "" : `${result.steps} steps, SPL ${result.spl.toFixed(2)}`;
  figure.appendChild(document.createElement("figcaption")).textContent =
    `${result.instruction ?? result.goal}: ${filters.outcome(result)}\n${result.scene} / ${result.episode_id}\n${numbers}`;
  return figure;
}

function showMore() {
  const list = byId("episodes");
  list.append(...matching.slice(list.children.length, list.children.length + PAGE_SIZE).map(card));
  byId("more").hidden = list.children.length === matching.length;
}

function update() {
  const { results, traces } = data.evaluations[byId("evaluation").selectedIndex];
  matching = results.map((result, index) => ({ result, trace: traces[index] }));
  for (const [id, valueOf] of Object.entries(filters)) {
    const select = byId(id);
    const values = [...new Set(results.map(valueOf))].sort();
    const chosen = select.selectedIndex > 0 ? values.indexOf(select.value) : -1;
    select.replaceChildren(new Option("all"), ...values.map((value) => new Option(value, value)));
    select.selectedIndex = chosen + 1;
    if (chosen >= 0) matching = matching.filter(({ result }) => valueOf(result) === values[chosen]);
  }
  byId("count").textContent = `${matching.length} of ${results.length} episodes`;
  byId("episodes").replaceChildren();
  showMore();
}

byId("filters").addEventListener("change", update);
byId("more").addEventListener("click", showMore);
update();
