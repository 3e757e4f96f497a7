// Tokens reach the page only as text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { labels, measures, pool, scale } = data;
const [layers, heads, cells] = data.shape;
const packed = new Blob([Uint8Array.from(atob(data.maps), (letter) => letter.charCodeAt(0))]);
const maps = new Uint8Array(await new Response(packed.stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer());
const TICK = 8; // cells between the numbers on a pooled map's axes
let { layer, head } = data;
let query = cells - 1;

const times = (count, make) => Array.from({ length: count }, (_, index) => make(index));
const channels = (hex) => times(3, (index) => parseInt(hex.slice(1 + 2 * index, 3 + 2 * index), 16));
const palette = times(scale.levels + 1, (level) => {
  const place = (level / scale.levels) * (scale.colours.length - 1);
  const [low, high] = [Math.floor(place), Math.ceil(place)].map((index) => channels(scale.colours[index]));
  return low.map((value, index) => Math.round(value + (high[index] - value) * (place % 1)));
}).concat([channels(scale.missing)]);
const colour = (level) => `rgb(${palette[level]})`;
const mapOf = (one) => maps.subarray((layer * heads + one) * cells ** 2).subarray(0, cells ** 2);
const number = (value) => value.toLocaleString("en");
const mark = (elements, chosen) => elements.forEach((one, index) => one.classList.toggle("chosen", index === chosen));

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function paint(canvas, map) {
  const image = new ImageData(cells, cells);
  map.forEach((level, index) => image.data.set([...palette[level], 255], 4 * index));
  canvas.width = canvas.height = cells;
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function legend(bar, ticks) {
  bar.replaceChildren();
  bar.style.background = `linear-gradient(to right, ${scale.colours})`;
  for (const [place, textContent] of ticks) add(bar, "span", { textContent }).style.left = `${100 * place}%`;
}

function showMeasure() {
  const { heading, meaning, shown, values } = measures[byId("measure").selectedIndex];
  const known = values.filter((value) => value >= 0);
  const [least, most] = [Math.min(...known), Math.max(...known)];
  squares.forEach((square, index) => {
    // Without the root, a few broad heads would leave all others white.
    const level = Math.round(scale.levels * Math.sqrt((values[index] - least) / (most - least || 1)));
    square.style.background = colour(values[index] < 0 ? scale.levels + 1 : level);
    square.title = `Layer ${Math.floor(index / heads)}, head ${index % heads}: ${heading} ${shown[index]}`;
  });
  byId("meaning").textContent = `${meaning}. Rows are layers, and columns are heads.`;
  legend(byId("range"), [least, most].map((value, place) => [place, shown[values.indexOf(value)] ?? ""]));
}

function showHead(newLayer, newHead) {
  byId("layer").selectedIndex = layer = Math.min(Math.max(newLayer, 0), layers - 1);
  byId("head").selectedIndex = head = Math.min(Math.max(newHead, 0), heads - 1);
  paint(byId("map"), mapOf(head));
  siblings.forEach((sibling, one) => paint(sibling.firstChild, mapOf(one)));
  figures.forEach((figure, index) => (figure.textContent = measures[index].shown[layer * heads + head]));
  mark(squares, layer * heads + head);
  mark(siblings, head);
  showQuery(query);
  showCell();
}

function showQuery(row) {
  query = row;
  const map = mapOf(head);
  words.forEach((word, key) => {
    const level = map[query * cells + key];
    word.style.background = colour(level);
    word.style.color = level > 0.55 * scale.levels && level <= scale.levels ? "white" : "";
  });
  mark(words, query);
}

function describe(cell) {
  if (pool === 1) return `${cell} “${labels[cell]}”`;
  return `${number(cell * pool)}–${number(Math.min((cell + 1) * pool, data.tokens) - 1)} “${labels[cell]}…”`;
}

function showCell(row, column) {
  const cursor = byId("cursor");
  cursor.hidden = row === undefined;
  if (pool === 1) axes.forEach((axis, index) => mark(axis, [row, column][index]));
  if (cursor.hidden) return (byId("readout").textContent = hint);
  const level = mapOf(head)[row * cells + column];
  const weight = level > scale.levels ? "Not finite" : ((level / scale.levels) ** scale.root).toPrecision(2);
  byId("readout").textContent = `${weight} from ${describe(row)} to ${describe(column)}`;
  Object.assign(cursor.style, { top: `${(100 * row) / cells}%`, left: `${(100 * column) / cells}%` });
  showQuery(row);
}

const hint = byId("readout").textContent + (pool === 1 ? " Point at a token below to see what it reads." : "");
for (const [name, value] of Object.entries({ layers, heads, cells, labels: pool === 1 ? cells : cells / TICK })) {
  document.body.style.setProperty(`--${name}`, value);
}
const options = { layer: times(layers, String), head: times(heads, String), measure: measures.map((one) => one.heading) };
for (const [id, names] of Object.entries(options)) {
  for (const textContent of names) add(byId(id), "option", { textContent });
}

const numbered = (index, count, room) => ({ textContent: index % Math.ceil(count / room) ? "" : index });
add(byId("overview"), "span");
times(heads, (one) => add(byId("overview"), "span", numbered(one, heads, 16)));
const squares = times(layers, (row) => {
  add(byId("overview"), "span", numbered(row, layers, 48));
  return times(heads, (one) => add(byId("overview"), "button", { tabIndex: -1, onclick: () => showHead(row, one) }));
}).flat();
const siblings = times(heads, (one) => {
  const sibling = add(byId("siblings"), "button", { onclick: () => showHead(layer, one) });
  add(sibling, "canvas");
  sibling.append(`head ${one}`);
  return sibling;
});
const figures = measures.map(({ heading, meaning }) => {
  const figure = add(byId("figures"), "div", { title: meaning });
  add(figure, "dt", { textContent: heading });
  return add(figure, "dd");
});
const ticks = pool === 1 ? labels : times(cells, (cell) => (cell % TICK ? "" : number(cell * pool)));
const axes = ["queries", "keys"].map((id) => ticks.map((textContent) => add(byId(id), "span", { textContent })));
const words = (pool === 1 ? labels : []).map((textContent, row) =>
  add(byId("text"), "span", { textContent, onpointerenter: () => showQuery(row) }),
);
byId("plot").classList.toggle("pooled", pool > 1);
legend(byId("weights"), scale.ticks.map((weight) => [weight ** (1 / scale.root), weight]));

byId("measure").onchange = showMeasure;
byId("layer").onchange = byId("head").onchange = () => showHead(byId("layer").selectedIndex, byId("head").selectedIndex);
byId("map").onpointerleave = () => showCell();
byId("map").onpointermove = ({ offsetX, offsetY, target }) => {
  const cell = (offset) => Math.min(Math.max(Math.floor((offset / target.clientWidth) * cells), 0), cells - 1);
  showCell(cell(offsetY), cell(offsetX));
};
document.onkeydown = (event) => {
  const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!move || event.target.tagName === "SELECT" || event.altKey || event.metaKey) return;
  event.preventDefault();
  showHead(layer + move[0], head + move[1]);
};
showMeasure();
showHead(layer, head);
