"use strict";
// Names come from users' files, so they reach the page only as text nodes.
const byId = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const shared = JSON.parse(byId("shared").textContent);
const PAGE_SIZE = 40;
const filters = {
  outcome: (episode) => episode.ending,
  sight: (episode) => episode.sight,
  goal: (episode) => episode.goal,
  stop: (episode) => episode.stopped_at,
  scene: (episode) => episode.scene,
  video: (episode) => (episode.videos.length ? "filmed" : "not filmed"),
};
let episodes = [];
let matching = [];

function shape(parent, tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return parent.appendChild(element);
}

// A square of 100 units that holds the floor and every marker, with room for the scale below.
function frameOf(plan, floors) {
  const [x, y, width, height] = plan.bounds;
  const markers = floors.flatMap((floor) => [...floor.path.flat(), ...floor.goals, ...floor.shortest.flat()]);
  const points = [[x, y], [x + width, y + height], ...markers];
  const [across, down] = [0, 1].map((axis) => points.map((point) => point[axis]));
  const span = (values) => Math.max(...values) - Math.min(...values);
  const middle = (values) => Math.min(...values) + span(values) / 2;
  const scale = Math.min(92 / span(across), 84 / span(down));
  const [cx, cy] = [middle(across), middle(down)];
  return { scale, place: ([px, py]) => [50 + (px - cx) * scale, 46 + (py - cy) * scale] };
}

// The path's ends get a ring and a dot. Where it passes to another floor's map, it gets a diamond.
function drawEnds(svg, floor, place) {
  const ends = floor.path.flatMap((stretch) => [stretch[0], stretch.at(-1)]).map(place);
  const circles = { start: floor.has_start && ends.shift(), end: floor.has_end && ends.pop() };
  for (const [x, y] of ends) shape(svg, "path", { class: "stairs", d: `M${x} ${y - 2}l2 2l-2 2l-2-2z` });
  for (const [name, point] of Object.entries(circles)) {
    if (point) shape(svg, "circle", { class: name, cx: point[0], cy: point[1], r: 2 });
  }
}

function drawMap(maps, floor, floors) {
  const svg = shape(maps, "svg", { viewBox: "0 0 100 100", role: "img" });
  const plan = shared.plans[floor?.plan];
  if (!plan) return;
  const { scale, place } = frameOf(plan, floors);
  const [x, y] = place(plan.bounds);
  const [width, height] = plan.bounds.slice(2).map((side) => side * scale);
  shape(svg, "image", { href: "data:image/png;base64," + plan.png, x, y, width, height });
  for (const [gx, gy] of floor.goals.map(place)) {
    shape(svg, "rect", { class: "goal", x: gx - 2, y: gy - 2, width: 4, height: 4 });
  }
  for (const name of ["path", "shortest", "predicted"]) {
    for (const stretch of floor[name]) shape(svg, "polyline", { class: name, points: stretch.map(place).join(" ") });
  }
  drawEnds(svg, floor, place);
  const metres = [100, 50, 20, 10, 5, 2, 1].find((length) => length * scale < 35) ?? 0.5;
  shape(svg, "path", { class: "scale", d: `M4 94v2h${metres * scale}v-2` });
  shape(svg, "text", { x: 6 + metres * scale, y: 97 }).textContent = `${metres} m`;
  if (floors.length > 1) shape(svg, "text", { class: "floor", x: 96, y: 97 }).textContent = `floor ${floor.number}`;
}

// The lines that say how an episode ended, and for a failure what it saw.
function account(episode) {
  const place = episode.stopped_at ? ` at ${episode.stopped_at}` : "";
  const lines = [`${episode.instruction ?? episode.goal}: ${episode.ending}${place}`];
  if (!episode.success && episode.sight !== "unknown") lines.push(episode.sight);
  return lines;
}

function card(episode) {
  const figure = document.createElement("figure");
  figure.classList.toggle("success", episode.success > 0);
  figure.classList.toggle("floors", episode.floors.length > 1);
  const maps = figure.appendChild(document.createElement("div"));
  const [lowest, ...others] = episode.floors; // An episode that was not played gets a blank map.
  for (const floor of [lowest, ...others]) drawMap(maps, floor, episode.floors);
  const numbers = episode.spl === null ? "" : `${episode.steps} steps, SPL ${episode.spl.toFixed(2)}`;
  const caption = figure.appendChild(document.createElement("figcaption"));
  caption.textContent = [...account(episode), `${episode.scene}/${episode.episode_id}`, numbers].join("\n");
  for (const href of episode.videos) {
    const textContent = href.match(/((?:policy-)?\d+p)\.mp4$/)?.[1].replace("-", " ") ?? "video";
    caption.append(" ", Object.assign(document.createElement("a"), { href, textContent: `▶ ${textContent}` }));
  }
  return figure;
}

function showMore() {
  const list = byId("episodes");
  list.append(...matching.slice(list.children.length, list.children.length + PAGE_SIZE).map(card));
  byId("more").hidden = list.children.length === matching.length;
}

function filter() {
  matching = episodes;
  for (const [id, valueOf] of Object.entries(filters)) {
    const select = byId(id);
    const values = [...new Set(episodes.map(valueOf))].filter((value) => value !== undefined).sort();
    select.parentNode.hidden = !values.length;
    const chosen = select.selectedIndex > 0 ? values.indexOf(select.value) : -1;
    select.replaceChildren(new Option("all"), ...values.map((value) => new Option(value, value)));
    select.selectedIndex = chosen + 1;
    if (chosen >= 0) matching = matching.filter((episode) => valueOf(episode) === values[chosen]);
  }
  byId("count").textContent = `${matching.length} of ${episodes.length} episodes`;
  byId("episodes").replaceChildren();
  showMore();
}

// Only the chosen evaluation is parsed and drawn, so that many cost little.
function choose() {
  const index = byId("evaluation").selectedIndex;
  episodes = JSON.parse(all("script.episodes")[index].textContent);
  byId("details").replaceChildren(all("template")[index].content.cloneNode(true));
  for (const row of all("#scores tbody tr")) row.classList.toggle("chosen", +row.dataset.row === shared.rows[index]);
  for (const line of all("[id^=curve-]")) {
    const isChosen = line.id.startsWith(`curve-${shared.curves[index]}-`);
    if (line.classList.toggle("chosen", isChosen)) line.parentNode.append(line);
  }
  filter();
}

// Numbers go from the largest and names from the first. A second click reverses that.
function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const text = (row) => row.cells[heading.cellIndex].textContent;
  const number = (row) => (/^[-+]?\d/.test(text(row)) ? parseFloat(text(row)) : -Infinity);
  const sign = (heading.dataset.sign = -(heading.dataset.sign ?? -1));
  const order = (a, b) => number(b) - number(a) || text(a).localeCompare(text(b), "en", { numeric: true });
  body.append(...[...body.rows].sort((a, b) => sign * order(a, b)));
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("th")) sortBy(target.closest("th"));
  const row = target.closest("#scores tbody tr");
  if (!row) return;
  byId("evaluation").selectedIndex = shared.rows.indexOf(+row.dataset.row);
  choose();
});
byId("evaluation").addEventListener("change", choose);
byId("filters").addEventListener("change", filter);
byId("more").addEventListener("click", showMore);
choose();
